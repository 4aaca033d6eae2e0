"""The key and value cache for decoding."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope._core.checks import check_int
from torch_rope._core.compat import is_eager

_MIN_HEADROOM = 16


class KVCache:
    """What one attention block remembers between calls. `layer(i)` gives a cache to each block of a model.

    New tokens are written into spare room, which grows by half when it runs out, or is `capacity` tokens
    from the start. With a sliding window, only the window is kept. Results never depend on the capacity.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = None if capacity is None else check_int("capacity", capacity)
        self.reset()

    def reset(self) -> None:
        """Forget everything, to start another sequence."""
        self.seen = 0
        self.real: Tensor | None = None  # the latest attention mask
        self._buffers: list[Tensor] = []  # each (batch, heads, room, width)
        self._stop = 0
        self._keep: int | None = None
        self._layers: dict[int, KVCache] = {}
        self._owner: weakref.ref[nn.Module] | None = None

    @property
    def length(self) -> int:
        """The number of tokens seen, padding included."""
        return self._layers[0].length if 0 in self._layers else self.seen

    @property
    def nbytes(self) -> int:
        """The memory held, spare room and layers included."""
        own = sum(buffer.untyped_storage().nbytes() for buffer in self._buffers)
        return own + sum(layer.nbytes for layer in self._layers.values())

    def layer(self, index: int) -> "KVCache":
        if index not in self._layers:
            self._layers[index] = KVCache(self.capacity)
        return self._layers[index]

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder the rows of the batch, as beam search does."""
        self._buffers = [buffer[rows] for buffer in self._buffers]
        self.real = None if self.real is None else self.real[rows]
        for layer in self._layers.values():
            layer.select(rows)

    @contextmanager
    def used_by(self, block: nn.Module) -> Iterator[None]:
        """Around one call. If it fails, the cache stays as it was."""
        if self.seen and self._owner is not None and self._owner() is not block:
            # Two blocks on one cache would silently read each other's keys.
            raise ValueError("this cache belongs to another attention block; give block i cache.layer(i)")
        before = self.__dict__.copy()  # enough, since held tokens are never overwritten
        self._owner = weakref.ref(block)
        try:
            yield
        except BaseException:
            self.__dict__.update(before)
            raise

    def held(self) -> list[Tensor]:
        """What is remembered, in the order given to `append`."""
        count = self._count()
        if self._keep is not None and not is_eager():
            # A slice would cost one more graph when the window fills.
            slots = torch.arange(self._stop - count, self._stop, device=self._buffers[0].device)
            return [buffer.index_select(2, slots) for buffer in self._buffers]
        return [buffer.narrow(2, self._stop - count, count) for buffer in self._buffers]

    def key_slot(self, count: int) -> Tensor | None:
        """Where the next `count` keys will go, if there is room, so that a kernel can write them there."""
        return self._buffers[0].narrow(2, self._stop, count) if is_eager() and self._has_room(count) else None

    def append(self, new: list[Tensor], keep: int | None, recorded: bool) -> list[Tensor]:
        """Add tokens and return all that are held, then drop all but the last `keep`.

        `recorded` says that autograd will need the result, so later calls must not write next to it.
        """
        self.check_like(new)
        count = new[0].shape[2]
        total = self._count() + count
        compiled_without_room = not is_eager() and (self.capacity is None or keep is not None)
        if recorded or compiled_without_room:  # in a graph, growing now and then would cost recompilations
            joined = (
                [torch.cat(pair, 2) for pair in zip(self.held(), new, strict=True)] if self._buffers else new
            )
            self._buffers, self._stop = joined, joined[0].shape[2]
        else:
            if not self._has_room(count):
                wanted = self.capacity if keep is None else None
                self._move(new, wanted if wanted is not None and wanted >= total else _with_headroom(total))
            for buffer, tensor in zip(self._buffers, new, strict=True):
                buffer.narrow(2, self._stop, count).copy_(tensor)  # torch skips a copy onto itself
            self._stop += count
        everything = [buffer.narrow(2, self._stop - total, total) for buffer in self._buffers]
        self.seen, self._keep = self.seen + count, keep
        if keep is not None and is_eager() and self._buffers[0].shape[2] > _with_headroom(keep + 1):
            self._move(new, keep if recorded else _with_headroom(keep))
        return everything

    def promote_last(self, new: Tensor) -> Tensor:
        """Give `new` and the last of the held tensors one dtype, as when fractional positions follow whole ones."""
        if not self._buffers or self._buffers[-1].dtype is new.dtype:
            return new
        dtype = torch.promote_types(self._buffers[-1].dtype, new.dtype)
        self._buffers = [*self._buffers[:-1], self._buffers[-1].to(dtype)]
        return new.to(dtype)

    def replace(self, state: list[Tensor], count: int) -> None:
        """For a block that sums `count` more tokens into a state of fixed size."""
        self._buffers, self._stop = state, state[0].shape[2]
        self.seen += count

    def check_like(self, new: list[Tensor]) -> None:
        if self._buffers and _kinds(self._buffers) != _kinds(new):
            raise ValueError(
                f"the cache holds (batch, heads, width, dtype, device) = {_kinds(self._buffers)}, "
                f"but this call gives {_kinds(new)}; use a new KVCache for a new batch"
            )

    def _count(self) -> int:
        return self._stop if self._keep is None else torch.sym_min(self._stop, self._keep)

    def _has_room(self, count: int) -> bool:
        return len(self._buffers) > 0 and self._stop + count <= self._buffers[0].shape[2]

    def _move(self, like: list[Tensor], room: int) -> None:
        held = self.held()
        if is_eager():
            with torch.inference_mode(False):  # an inference tensor could not be written to outside that mode
                buffers = _allocate(like, room)
        else:
            buffers = _allocate(like, room)
        self._buffers, self._stop = buffers, self._count()
        for index, old in enumerate(held):
            buffers[index].narrow(2, 0, self._stop).copy_(old)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_owner": None}


def _with_headroom(tokens: int) -> int:
    return tokens + max(tokens // 2, _MIN_HEADROOM)


def _allocate(like: list[Tensor], room: int) -> list[Tensor]:
    return [torch.empty(*x.shape[:2], room, x.shape[3], dtype=x.dtype, device=x.device) for x in like]


def _kinds(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.shape[0], x.shape[1], x.shape[3], x.dtype, x.device) for x in tensors]
