"""What lets a CUDA graph hold a decode step: a record, on the GPU, of which slots of a cache are filled.

A replay runs no Python. So the captured step finds its slot and its position in this record, attends over the
whole capacity, and moves the record on.
"""

import torch
from torch import Tensor

_PADDING, _TOKEN = 1, 2  # 0 is an empty slot


class Slots:
    def __init__(self, batch: int, capacity: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._states = torch.zeros(batch, capacity, dtype=torch.int8, device=device)
        self.captured = False  # from then on, only this record knows the length

    def write(self, length: int, key_padding_mask: Tensor | None) -> None:
        self._states[:, length:].zero_()
        if key_padding_mask is None:
            self._states[:, :length].fill_(_TOKEN)
        else:
            self._states[:, :length].copy_(key_padding_mask).add_(_PADDING)

    def read(self) -> tuple[int, Tensor | None]:
        """The length and the padding mask. This waits for the GPU."""
        length = int(self._states[0].count_nonzero())
        mask = self._states[:, :length] == _TOKEN
        return length, None if mask.all() else mask

    def next_positions(self) -> Tensor:
        return (self._states == _TOKEN).sum(-1, keepdim=True)

    def append(self, buffers: list[Tensor], new: list[Tensor]) -> Tensor:
        """Write one token to the next slot, and give the mask of all slots. A full cache is a device assert."""
        self.captured = True
        slot = self._states[:1].count_nonzero(-1)
        for buffer, tensor in zip(buffers, new, strict=True):
            buffer.index_copy_(2, slot, tensor)
        return self._states.index_fill_(1, slot, _TOKEN) == _TOKEN
