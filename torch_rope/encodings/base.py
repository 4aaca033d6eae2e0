"""The interface between an encoding and attention."""

import itertools
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from torch_rope._core.compat import untraced
from torch_rope._core.inputs import Offset

MAX_HEAD_DIM = 4096
_numbers = itertools.count()
_by_number: "WeakValueDictionary[int, PositionEncoding]" = WeakValueDictionary()


class PositionEncoding(nn.Module):
    """An encoding acts at the input, on q and k, or on the scores, by overriding the methods for that place.

    q and k are (batch, heads, seq, head_dim). A token's position is `positions + offset`, and no
    `positions` means 0, 1, 2...
    """

    acts_on_scores: ClassVar[bool] = False
    # Tables are derived from these attributes, so assigning to one later would silently do nothing.
    _settings: ClassVar[tuple[str, ...]] = ()

    num_axes: int = 1
    first_head: int | None = None  # set on the copy that serves one rank's share of the heads
    softmax_scale_factor: float = 1.0
    reads_length: bool = False  # if so, attention caches raw keys and calls `encode_with_length`

    def __init__(self) -> None:
        super().__init__()
        self._take_handle()

    def _take_handle(self) -> None:
        """An operator takes no modules, so a compiled graph hands it this number instead.

        A user's class gets none: it may keep state that the graph has yet to write back.
        """
        self._operator_handle = None
        if self.acts_on_scores and type(self).__module__.startswith("torch_rope."):
            number = next(_numbers)
            _by_number[number] = self
            with untraced(), torch.inference_mode(False):
                self._operator_handle = torch.tensor(number, device="cpu")

    def check_attention(self, dim: int, num_heads: int, head_dim: int, causal: bool) -> None:
        """Raise if this encoding does not fit such an attention block."""

    def encode_input(self, x: Tensor, positions: Tensor | None, offset: Offset) -> Tensor:
        return x

    def encode_qk(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None,
        offset: Offset,
        q_norm: nn.RMSNorm | None = None,
        k_norm: nn.RMSNorm | None = None,
        k_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The normalised queries, and the keys as they are cached. Keys may be written to `k_out`."""
        return normalized(q, q_norm), normalized(k, k_norm)

    def encode_with_length(self, x: Tensor, positions: Tensor, length: Tensor) -> Tensor:
        """Finish encoding queries or keys once the length of their sequence is known."""
        return x

    def encode_scores(
        self, q: Tensor, k: Tensor, q_positions: Tensor, k_positions: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """For a block of queries and its keys: q, k and a bias, so that scores are scale * q.k + bias.

        Positions are (batch or 1, seq). It is called only if `acts_on_scores` is set.
        """
        return q, k, None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._settings and name in self.__dict__:
            raise AttributeError(
                f"{name} cannot change after construction; build a new {type(self).__name__}"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_operator_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_handle()

    def extra_repr(self) -> str:
        values = ((name, getattr(self, name)) for name in self._settings)
        return ", ".join(f"{name}={value!r}" for name, value in values if value is not None)


def encoding_for(handle: Tensor) -> PositionEncoding:
    encoding = _by_number.get(int(handle))
    if encoding is None:
        raise RuntimeError(
            "the encoding of this compiled attention was deleted; keep it until after backward()"
        )
    return encoding


def normalized(x: Tensor, norm: nn.RMSNorm | None) -> Tensor:
    """Under autocast the weight is wider than `x`; the result keeps the dtype of `x`."""
    if norm is None:
        return x
    return norm(x if norm.weight is None else x.to(norm.weight.dtype)).to(x.dtype)


def check_fits(encoding: PositionEncoding, name: str, value: int) -> None:
    if getattr(encoding, name) != value:
        raise ValueError(
            f"the {type(encoding).__name__} has {name}={getattr(encoding, name)}, "
            f"but the attention has {name}={value}; build it with the same value"
        )
