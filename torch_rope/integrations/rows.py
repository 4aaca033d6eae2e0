"""Add the rows of a new encoding to a stack's input: where its table was, or else before its first layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.encodings import LearnedEmbedding, LearnedGridEmbedding
from torch_rope.integrations import relay
from torch_rope.positions import grid_positions

KEPT = "kept_rows"  # of an old table: a constant vector, and one that marks the first token


@dataclass(frozen=True)
class Rows:
    """`host` holds the encoding under `name`, and the kept rows, if there are any."""

    host: nn.Module
    name: str
    width: int
    first: int = 0  # what the model's own ids count from
    seq_dim: int = 1
    on_patches: bool = False
    table: str = ""  # the name of the emptied table, which follows the model's device and dtype
    argument: int | None = None  # the place of the ids, or of the request to resample, among the arguments
    sends_ids: bool = (
        False  # the stack has no argument that we know for its positions, so these ids tell them
    )

    @property
    def encoding(self) -> Any:
        encoding = getattr(self.host, self.name, None)
        return encoding if encoding is not None and encoding.acts_on_input else None

    @property
    def adds_nothing(self) -> bool:
        return self.encoding is None and not hasattr(self.host, KEPT)

    def at(self, positions: Tensor, like: Tensor) -> Tensor:
        """(..., width) for positions of any shape."""
        flat = positions.reshape(1, -1)
        rows = like.new_zeros(()).expand(*flat.shape, self.width)
        if self.encoding is not None:  # RoBERTa's padding comes before position 0
            rows = self.encoding(
                rows, flat.clamp(min=0) if isinstance(self.encoding, LearnedEmbedding) else flat
            )
        return self._with_kept(rows, flat == 0).reshape(*positions.shape, self.width)

    def on_grid(self, like: Tensor) -> Tensor:
        """(1, tokens, width) for the (batch, tokens, width) of the latest image."""
        grid, tokens, encoding = relay.grid(), like.shape[1], self.encoding
        patches = grid[0] * grid[1]
        rows = like.new_zeros(()).expand(1, patches, self.width)
        if isinstance(encoding, LearnedGridEmbedding):
            if encoding.grid != grid:
                raise ValueError(
                    f"the image has {grid} patches, and the table {encoding.grid}; swap with length={grid}"
                )
            rows = encoding(like.new_zeros(()).expand(1, encoding.max_positions, self.width))
            rows = torch.cat(
                (
                    rows[:, :-patches],
                    like.new_zeros(1, tokens - rows.shape[1], self.width),
                    rows[:, -patches:],
                ),
                1,
            )
        elif encoding is not None:
            rows = encoding(rows, grid_positions(grid, device=like.device))
        rows = nn.functional.pad(rows, (0, 0, tokens - rows.shape[1], 0))  # a class token has no position
        is_class_token = torch.arange(tokens, device=like.device)[None] < min(tokens - patches, 1)
        return self._with_kept(rows, is_class_token)

    def _with_kept(self, rows: Tensor, is_first: Tensor) -> Tensor:
        if not hasattr(self.host, KEPT):
            return rows
        constant, marker = getattr(self.host, KEPT).to(rows).unbind()
        return rows + constant + is_first.to(rows.device)[..., None] * marker


class GivesRows:
    """Goes ahead of a module that returned the rows of a table."""

    _swap_rows: Rows

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        like = self.get_buffer(self._swap_rows.table)  # type: ignore[attr-defined]
        positions = relay.positions().counted
        if self._swap_rows.argument is not None:
            positions = [*args, *kwargs.values()][0] - self._swap_rows.first
        if self._swap_rows.sends_ids and positions is not None:
            relay.set_positions(relay.Positions(positions.reshape(-1, positions.shape[-1]), None))
        if self._swap_rows.adds_nothing:
            return like.new_zeros(())  # type: ignore[no-any-return]
        assert positions is not None
        return self._swap_rows.at(positions, like)


class GivesZeros:
    """Goes ahead of an embedding that is looked up for each patch, or for each pair of tokens."""

    def forward(self: Any, ids: Tensor) -> Tensor:
        return self.get_buffer("weight").new_zeros(*[1] * ids.ndim, self.embedding_dim)  # type: ignore[no-any-return]


class ResamplesRows:
    """Goes ahead of the embeddings of transformers' ViTs, which then take an image of any size."""

    _swap_rows: Rows

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._swap_rows.argument is not None:
            args, kwargs = args[: self._swap_rows.argument], {**kwargs, "interpolate_pos_encoding": True}
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def interpolate_pos_encoding(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        return (
            embeddings.new_zeros(()) if self._swap_rows.adds_nothing else self._swap_rows.on_grid(embeddings)
        )


class AddsRows:
    """Goes ahead of the first layer."""

    _swap_rows: Rows

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = relay.first_tensor(args, kwargs)
        tokens = x.transpose(self._swap_rows.seq_dim, 1)
        if self._swap_rows.on_patches:
            rows = self._swap_rows.on_grid(tokens)
        else:
            positions = relay.positions().counted
            positions = kwargs.get("position_ids") if positions is None else positions
            if positions is None or positions.ndim != 2 or positions.shape[-1] != tokens.shape[1]:
                positions = torch.arange(tokens.shape[1], device=x.device)[None]
            rows = self._swap_rows.at(positions.to(x.device), tokens)
        args, kwargs = relay.replaced(args, kwargs, x, x + rows.transpose(self._swap_rows.seq_dim, 1))
        return super().forward(*args, **kwargs)  # type: ignore[misc]
