"""The classes that a model which 0.2.0 changed and pickled is made of. Nothing else uses them."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.precision import compute_dtype
from torch_rope.encodings import RotaryEmbedding, SinusoidalEmbedding
from torch_rope.integrations import seam
from torch_rope.integrations.editing import View
from torch_rope.integrations.far_attention import AttendsToFarKeys, FarLayer
from torch_rope.integrations.hf_compat import find_cache
from torch_rope.integrations.removal import Unrotated
from torch_rope.integrations.stacks import arguments_of
from torch_rope.positions import grid_positions

GRID_POSITIONS = "grid_positions"

for _name in (
    "swap_text",
    "swap_vit",
    "projections",
    "rectified_attention",
):  # where the pickles look for them
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]


def check_not_pickled(model: nn.Module) -> None:
    if any(isinstance(module, ComputedTable | ComputedGrid) for module in model.modules()):
        raise ValueError(
            "model was swapped and pickled by torch-rope 0.2.0; before another swap, write it with "
            "save_pretrained and read it with torch_rope.load_pretrained"
        )


class DefersCaching:
    """Went ahead of a rectified layer. As it loads, the layer becomes one of today's."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._far = FarLayer(tuple(arguments_of(self)), vars(self).pop("rectified")[0])
        bindings = {name: each for name, each in self._override[1] if isinstance(each, Unrotated)}
        seam.open_seam(self, AttendsToFarKeys, True, bindings)


class OneFunction:
    """With `rectified_attention`, it stood for transformers' attention functions in such a layer."""


rectified_attention = OneFunction


class ComputedTable(nn.Module):
    weight: Tensor
    encoding: RotaryEmbedding | SinusoidalEmbedding
    first: int

    def forward(self, position_ids: Tensor) -> Tensor:
        if isinstance(self.encoding, RotaryEmbedding):
            return self.weight.new_zeros(())
        return self.encoding.rows(position_ids - self.first, dtype=compute_dtype(self.weight.dtype)).to(
            self.weight
        )


class AnyLength:
    """Goes ahead of BERT's embeddings, whose default ids come from buffers as long as the old table."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tokens: Any = inputs_embeds if input_ids is None else input_ids
        if token_type_ids is None:
            token_type_ids = torch.zeros(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        if position_ids is None and not hasattr(self, "padding_idx"):  # RoBERTa counts its own
            # The one argument that is left is the length of the cache, under whichever name.
            cached = (*args, *kwargs.values(), 0)[0]
            position_ids = torch.arange(tokens.shape[1], device=tokens.device)[None] + cached
        return super().forward(input_ids, token_type_ids, position_ids, inputs_embeds, *args, **kwargs)  # type: ignore[misc]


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


def _grid(embeddings: Any, image_size: Any) -> tuple[int, int]:
    patch = embeddings.patch_embeddings.patch_size
    return image_size[0] // patch[0], image_size[1] // patch[1]


class RotatesProjections:
    """Runs the stock forward on a view of the layer, whose projections of q and k, or of q, k and v, rotate."""

    _rotation: tuple[RotaryEmbedding, tuple[str, ...]]
    _stock_class: type[nn.Module]
    layer_idx: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rope, names = self._rotation
        positions = kwargs.pop(GRID_POSITIONS, kwargs.get("position_ids"))
        cache = find_cache(*args, *kwargs.values())
        offset = cache.get_seq_length(self.layer_idx) if positions is None and cache is not None else 0

        def project(name: str, x: Tensor) -> Tensor:
            heads = getattr(self, name)(x).unflatten(-1, (-1, rope.head_dim))
            turning = heads.shape[2] // 3 * 2 if len(names) == 1 else heads.shape[2]
            turned = rope.rotate(heads[:, :, :turning], positions, offset=offset, seq_dim=1)
            return torch.cat((turned, heads[:, :, turning:]), 2).flatten(-2)

        return self._stock_class.forward(
            View(self, {name: partial(project, name) for name in names}), *args, **kwargs
        )
