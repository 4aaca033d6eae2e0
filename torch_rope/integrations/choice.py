"""What `swap` was asked for, checked."""

from dataclasses import dataclass
from typing import Any

from torch_rope.config.record import encoding_to_dict
from torch_rope.encodings import (
    LearnedEmbedding,
    LearnedGridEmbedding,
    PositionEncoding,
    RotaryEmbedding,
    SinusoidalEmbedding,
)

_KINDS: dict[str, Any] = {
    "rotary": RotaryEmbedding,
    "sinusoidal": SinusoidalEmbedding,
    "learned": LearnedEmbedding | LearnedGridEmbedding,
}


def kind_of(encoding: object) -> str | None:
    return next((kind for kind, classes in _KINDS.items() if isinstance(encoding, classes)), None)


@dataclass(frozen=True)
class Choice:
    """A kind, with the user's encoding if one was given and not only named."""

    kind: str
    encoding: Any = None
    length: Any = None
    resize: str = "extend"

    @classmethod
    def checked(
        cls, encoding: str | PositionEncoding, length: Any = None, resize: str = "extend"
    ) -> "Choice":
        named = isinstance(encoding, str)
        kind = encoding if isinstance(encoding, str) else kind_of(encoding)
        if kind not in _KINDS:
            raise (ValueError if named else TypeError)(
                f"encoding={encoding!r} must be 'rotary', 'sinusoidal', 'learned' or such an encoding"
            )
        if length is not None and encoding != "learned":
            raise ValueError(
                f"length={length!r} sizes a learned table, so it goes with encoding='learned' only; "
                "to run a rotary model on longer input, use extend_context"
            )
        if resize not in ("extend", "interpolate"):
            raise ValueError(f"resize={resize!r} must be 'extend' or 'interpolate'")
        return cls(kind, None if named else encoding, length, resize)

    def to_dict(self) -> dict[str, Any]:
        """Arguments of `swap` that give a model this shape, as JSON holds them. Weights are left out."""
        if self.kind != "learned":
            return {"encoding": self.kind if self.encoding is None else encoding_to_dict(self.encoding)}
        given = getattr(self.encoding, "grid", None) or getattr(self.encoding, "max_positions", None)
        return {"encoding": self.kind, "length": given or self.length}

    def computed(self, dim: int, head_dim: int, num_axes: int = 1) -> RotaryEmbedding | SinusoidalEmbedding:
        """The user's rotary or sinusoidal encoding, or the usual one of that kind."""
        if self.encoding is not None:
            return self.encoding
        if self.kind == "sinusoidal":
            return SinusoidalEmbedding(dim, num_axes=num_axes)
        return RotaryEmbedding(head_dim) if num_axes == 1 else RotaryEmbedding.axial(head_dim, num_axes)

    def check_fits(self, dim: int, head_dim: int, num_axes: int = 1) -> None:
        if self.encoding is None:
            return
        wanted = {"head_dim": head_dim} if self.kind == "rotary" else {"dim": dim}
        if self.kind != "learned":
            wanted["num_axes"] = num_axes
        for name, value in wanted.items():
            if getattr(self.encoding, name) != value:
                raise ValueError(
                    f"encoding has {name}={getattr(self.encoding, name)}, but the model needs "
                    f"{name}={value}; build it so, or pass {self.kind!r}"
                )
        if self.encoding.softmax_scale_factor != 1:
            raise ValueError(
                f"encoding has softmax_scale_factor={self.encoding.softmax_scale_factor:g}, which this "
                "attention would not apply; build its rule with scale_softmax=False"
            )
