"""`swap` for ViT, whose positions are the rows and columns of its patches."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.precision import compute_dtype
from torch_rope.config.record import encoding_to_dict
from torch_rope.encodings import LearnedGridEmbedding, RotaryEmbedding, SinusoidalEmbedding
from torch_rope.integrations import stored
from torch_rope.integrations.choice import Choice, kind_of
from torch_rope.integrations.editing import add_mixin, override, restore
from torch_rope.integrations.hf_compat import GRID_POSITIONS, send_positions, vit_attentions
from torch_rope.integrations.projections import set_rotation
from torch_rope.integrations.report import Report
from torch_rope.positions import grid_positions

_TABLE = "embeddings.position_embeddings"


class ComputedGrid:
    """Goes ahead of ViT's embeddings: sinusoidal rows or none, for an image of any size."""

    encoding: RotaryEmbedding | SinusoidalEmbedding

    def forward(
        self,
        pixel_values: Tensor,
        bool_masked_pos: Tensor | None = None,
        interpolate_pos_encoding: bool = False,
    ) -> Any:
        return super().forward(pixel_values, bool_masked_pos, interpolate_pos_encoding=True)  # type: ignore[misc]

    def interpolate_pos_encoding(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        if isinstance(self.encoding, RotaryEmbedding):
            return embeddings.new_zeros(())
        positions = grid_positions(_grid(self, (height, width)), device=embeddings.device)
        rows = self.encoding.rows(positions, dtype=compute_dtype(embeddings.dtype))
        return nn.functional.pad(rows, (0, 0, 1, 0)).to(embeddings.dtype)  # CLS has no position


class PassesGrid:
    """Goes ahead of `ViTModel`, the last place where the shape of the image is known."""

    embeddings: nn.Module

    def forward(
        self, pixel_values: Tensor, bool_masked_pos: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        grid = _grid(self.embeddings, pixel_values.shape[-2:])
        kwargs[GRID_POSITIONS] = grid_positions(grid, prefix_tokens=1, device=pixel_values.device)
        return super().forward(pixel_values, bool_masked_pos, *args, **kwargs)  # type: ignore[misc]


def swap_vit(model: Any, choice: Choice, report: Report) -> None:
    base, config = model.base_model, model.config
    embeddings = base.embeddings
    old, previous = embeddings.position_embeddings, getattr(embeddings, "encoding", None)
    if old.is_meta and hasattr(embeddings, "_hf_hook"):
        raise ValueError(f"{_TABLE} is offloaded; swap before offloading")
    attentions, dim = vit_attentions(base), config.hidden_size
    head_dim = getattr(
        base.get_submodule(next(iter(attentions))), "head_dim", dim // config.num_attention_heads
    )
    choice.check_fits(dim, head_dim, num_axes=2)
    same_grid = choice.length in (None, _grid(embeddings))
    if choice.encoding is None and choice.kind == (kind_of(previous) or "learned") and same_grid:
        return

    encoding = None
    if choice.kind == "learned":
        _set_learned(embeddings, _learned_table(embeddings, choice, report), config)
    else:
        encoding = choice.computed(dim, head_dim, num_axes=2)
        embeddings.encoding = encoding.to(old.device).train(embeddings.training)
        del embeddings.position_embeddings
        # Saved under the old table's key, the empty tensor makes stock loading fail on its shape.
        embeddings.register_buffer("position_embeddings", old.new_empty(1, 0, dim))
        override(embeddings, ComputedGrid)
        report.changed[_TABLE] = f"replaced by {encoding}"
        report.notes.append("images may now have any size")
        report.needs_fine_tuning = previous is None or encoding_to_dict(previous) != encoding_to_dict(
            encoding
        )
    rope = encoding if isinstance(encoding, RotaryEmbedding) else None
    for name, projections in attentions.items():
        set_rotation(base.get_submodule(name), rope, projections)
        if rope is not None:
            report.changed[name] = "rotates queries and keys by row and column"
    restore(base)
    send_positions(base, wanted=rope is not None)
    if rope is not None:
        add_mixin(base, PassesGrid)
    stored.write(config, {"encoding": encoding_to_dict(encoding)} if encoding else {})


def _grid(embeddings: Any, image_size: Any = None) -> tuple[int, int]:
    image_size = image_size or embeddings.patch_embeddings.image_size
    patch = embeddings.patch_embeddings.patch_size
    return image_size[0] // patch[0], image_size[1] // patch[1]


def _learned_table(embeddings: Any, choice: Choice, report: Report) -> LearnedGridEmbedding:
    old, present = embeddings.position_embeddings, _grid(embeddings)
    grid = present if choice.length is None else choice.length
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        raise ValueError(f"length={grid!r} must be the (rows, columns) of patches for a ViT, now {present}")
    report.needs_fine_tuning = True
    table = choice.encoding
    if table is not None:
        if not isinstance(table, LearnedGridEmbedding) or len(table.grid) != 2 or table.prefix_tokens != 1:
            raise ValueError(
                f"encoding={table!r} must be a LearnedGridEmbedding of two axes, with prefix_tokens=1"
            )
        report.changed[_TABLE] = f"the given table of {table.grid} patches"
    elif isinstance(old, nn.Parameter):
        with torch.device("meta"):
            table = LearnedGridEmbedding(present, old.shape[-1], prefix_tokens=1)
        table.weight = nn.Parameter(old.detach()[0], old.requires_grad)
        report.changed[_TABLE] = f"interpolated from {present} to {table.resize(grid).grid} patches"
    else:
        table = LearnedGridEmbedding(grid, old.shape[-1], prefix_tokens=1)
        report.changed[_TABLE] = f"a random table of {table.grid} patches"
    return table


def _set_learned(embeddings: Any, table: LearnedGridEmbedding, config: Any) -> None:
    restore(embeddings)
    if hasattr(embeddings, "encoding"):
        del embeddings.encoding
    weight = table.weight.detach().to(embeddings.position_embeddings, copy=True)
    embeddings.position_embeddings = nn.Parameter(weight[None], table.weight.requires_grad)
    patches = embeddings.patch_embeddings
    height, width = (count * size for count, size in zip(table.grid, patches.patch_size, strict=True))
    embeddings.image_size = patches.image_size = (height, width)
    patches.num_patches = len(weight) - 1
    config.image_size = height if height == width else [height, width]
