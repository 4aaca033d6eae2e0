"""The position builders, beside the few lines that people write themselves."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Case
from torch_rope import positions


def cases(tokens: int) -> Iterator[Case]:
    """Packed rows have as many documents as `tokens`, of 12 tokens each."""
    mask = (torch.arange(tokens) >= torch.arange(3)[:, None]).long()
    by_sum = {"cumsum, masked_fill": lambda: (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)}
    yield "positions_from_mask", partial(positions.positions_from_mask, mask), by_sum

    bounds = torch.arange(0, 12 * tokens + 1, 12)
    yield (
        "packed_positions",
        partial(positions.packed_positions, bounds),
        {
            "a loop": lambda: torch.cat([torch.arange(length) for length in bounds.diff().tolist()]),
            "repeat_interleave": lambda: (
                torch.arange(bounds[-1]) - bounds[:-1].repeat_interleave(bounds.diff())
            ),
        },
    )

    def zigzag(documents: list[Tensor]) -> Tensor:
        pieces = [document.chunk(4) for document in documents]
        return torch.cat([piece[index] for piece in pieces for index in (0, 3)])

    yield (
        "shard_positions, zigzag",
        partial(positions.shard_positions, bounds, 0, 2, zigzag=True),
        {"a loop": lambda: zigzag([torch.arange(length) for length in bounds.diff().tolist()])},
    )
    yield (
        "shard_indices, zigzag",
        partial(positions.shard_indices, bounds, 0, 2, zigzag=True),
        {"a loop": lambda: zigzag(torch.arange(bounds[-1]).split(bounds.diff().tolist()))},
    )

    def grid(*shape: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, shape)).T[:, None]

    yield (
        "grid_positions",
        partial(positions.grid_positions, (tokens, 9)),
        {"cartesian_prod": partial(grid, tokens, 9)},
    )

    def text_and_image() -> Tensor:
        text = torch.arange(tokens).expand(3, 1, -1)
        return torch.cat((text, grid(1, 6, 9) + tokens, text + (tokens + 9)), -1)

    yield (
        "multimodal_positions",
        partial(positions.multimodal_positions, [tokens, (6, 9), tokens]),
        {"cartesian_prod": text_and_image},
    )
