"""Rotary position embedding (Su et al. 2021)."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_rope._core.angles import (
    Angles,
    PositionAngles,
    compute_dtype,
    float64_device,
    geometric_frequencies,
)
from torch_rope._core.checks import check_int, check_number
from torch_rope._core.compat import distributed_like, is_eager
from torch_rope._core.inputs import (
    MAX_OFFSET,
    Offset,
    by_axis,
    check_position_values,
    check_positions,
    resolve_positions,
    widen,
)
from torch_rope.encodings.base import MAX_HEAD_DIM, PositionEncoding, check_fits
from torch_rope.encodings.frequencies import Frequencies, Length, check_frequencies, check_length
from torch_rope.encodings.functional import check_geometry
from torch_rope.rotation import Geometry, Norm, Shortcut, batch_and_seq, rotate
from torch_rope.scaling import LengthDependent, Scaling


class RotaryEmbedding(PositionEncoding):
    """Turns each pair of channels by position * frequency, so that q.k depends on distance alone.

    `rotary_dim` channels rotate, from `rotary_start`. `interleaved` pairs neighbours; the default pairs
    i with i + rotary_dim / 2. `frequencies` replaces theta's, as (pairs,), (heads, pairs) or, to mix
    position axes, (axes, heads, pairs). `axes` says which position axis drives each pair.

    >>> rope = RotaryEmbedding(64)
    >>> q, k = torch.randn(2, 8, 10, 64), torch.randn(2, 2, 10, 64)
    >>> near, far = rope(q, k), rope(q, k, offset=1_000_000)
    >>> torch.allclose(near[0][:, :2] @ near[1].mT, far[0][:, :2] @ far[1].mT, atol=1e-4)
    True
    """

    _settings = ("head_dim", "theta", "rotary_dim", "interleaved", "rotary_start", "scaling", "axes")

    def __init__(
        self,
        head_dim: int,
        theta: float = 10_000.0,
        *,
        rotary_dim: int | None = None,
        interleaved: bool = False,
        rotary_start: int = 0,
        scaling: Scaling | None = None,
        frequencies: Tensor | Sequence[Any] | None = None,
        axes: Tensor | Sequence[int] | None = None,
        learnable: bool = False,
    ) -> None:
        super().__init__()
        geometry = check_geometry(head_dim, rotary_dim, rotary_start, interleaved)
        self.head_dim, self.rotary_dim, self.rotary_start, self.interleaved, _ = geometry
        self.theta = check_number("theta", theta)
        if scaling is not None and not isinstance(scaling, Scaling):
            raise TypeError(
                f"scaling={scaling!r} must be a rule from torch_rope.scaling; from_config reads a rope_scaling dict"
            )
        self.scaling = scaling
        self._unscaled, self.axes = check_frequencies(frequencies, axes, self.theta, self.rotary_dim // 2)
        self.learned_frequencies: nn.Parameter | None
        self.register_parameter("learned_frequencies", None)
        self._derive()
        if learnable:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            self.learned_frequencies = nn.Parameter(torch.empty(self._source.unscaled().shape, dtype=dtype))
            self._derive()
            self.reset_parameters()

    def _derive(self) -> None:
        self._geometry = Geometry(self.head_dim, self.rotary_dim, self.rotary_start, self.interleaved)
        self._source = source = Frequencies(self._unscaled, self.theta, self.scaling, self.axes)
        self.num_axes, self.reads_length = source.num_axes, isinstance(self.scaling, LengthDependent)
        self.softmax_scale_factor = self.scaling.softmax_factor() if self.scaling else 1.0
        # Where this is set, the kernel needs nothing but the positions.
        self._inv_freq = (
            None if self.reads_length or self.learned_frequencies is not None else source.inv_freq
        )
        self._shortcut = self._inv_freq and Shortcut(self._inv_freq, self._geometry)

    @classmethod
    def from_config(
        cls, source: Any, *, layer: int | str | None = None, **overrides: Any
    ) -> "RotaryEmbedding":
        """From a Hugging Face config: a dict, config object, file, folder, preset name or Hub id."""
        from torch_rope.config import rotary_from_config

        return rotary_from_config(source, layer=layer, **overrides)

    @classmethod
    def axial(
        cls, head_dim: int, num_axes: int = 2, theta: float = 100.0, **options: Any
    ) -> "RotaryEmbedding":
        """For images and video: each axis gets an equal share of the pairs, with the full range of frequencies.

        Channels that do not divide evenly stay unrotated. Positions come from `grid_positions`.
        """
        width = options.pop("rotary_dim", None) or check_int("head_dim", head_dim) - options.get(
            "rotary_start", 0
        )
        share = check_int("head_dim", width, 2 * check_int("num_axes", num_axes), MAX_HEAD_DIM) // (
            2 * num_axes
        )
        frequencies = geometric_frequencies(check_number("theta", theta), share, share).repeat(num_axes)
        axes = [pair // share for pair in range(len(frequencies))]
        return cls(head_dim, theta, rotary_dim=2 * len(axes), frequencies=frequencies, axes=axes, **options)

    @classmethod
    def mixed(cls, head_dim: int, num_heads: int, theta: float = 10.0, **options: Any) -> "RotaryEmbedding":
        """Learnable 2D frequencies (RoPE-Mixed, Heo et al. 2024): axial at first, turned anew for each head."""
        axial = cls.axial(head_dim, 2, theta, rotary_dim=options.pop("rotary_dim", None))
        heads = torch.arange(check_int("num_heads", num_heads), dtype=torch.float64, device="cpu")
        direction = math.pi / 2 * (heads[:, None] / num_heads + heads.new_tensor(axial.axes))
        frequencies = axial.frequencies() * torch.stack((direction.cos(), direction.sin()))
        options.setdefault("learnable", True)
        return cls(head_dim, theta, rotary_dim=axial.rotary_dim, frequencies=frequencies, **options)

    @property
    def attention_factor(self) -> float:
        """What multiplies cos and sin."""
        return self._source.factor

    @property
    def learnable(self) -> bool:
        return self.learned_frequencies is not None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None = None,
        *,
        offset: Offset = 0,
        seq_dim: int = -2,
        inplace: bool = False,
        length: Length | None = None,
        q_norm: nn.RMSNorm | None = None,
        k_norm: nn.RMSNorm | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Rotate q and k in one pass, after their RMS norms if given.

        They are (batch, heads, seq, head_dim); (batch, seq, heads, head_dim) with `seq_dim=1`; or
        (tokens, heads, head_dim) with `seq_dim=0`. `offset`, an int or one value per row, is added to
        `positions`. A length-dependent rule reads `length`, by default each row's largest position + 1.
        """
        if k is None:
            raise TypeError("k is None; to rotate one tensor, call rotate(x)")
        shortcut = self._shortcut if not inplace and q_norm is None and k_norm is None else None
        if shortcut and (results := shortcut.run(q, k, positions, offset, seq_dim)):
            return results
        angles = self._angles(q, positions, offset, seq_dim, length)
        norms = None if q_norm is None and k_norm is None else (_norm("q", q_norm, q), _norm("k", k_norm, k))
        return rotate(q, k, angles, self._geometry, seq_dim, inplace, norms)

    def rotate(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        *,
        offset: Offset = 0,
        seq_dim: int = -2,
        inplace: bool = False,
        length: Length | None = None,
    ) -> Tensor:
        """Rotate one tensor, for queries and keys of different lengths."""
        shortcut = None if inplace else self._shortcut
        if shortcut and (results := shortcut.run(x, None, positions, offset, seq_dim)):
            return results[0]
        self._require_length("rotate", length)
        angles = self._angles(x, positions, offset, seq_dim, length)
        return rotate(x, None, angles, self._geometry, seq_dim, inplace)[0]

    def shift(
        self,
        k: Tensor,
        delta: float | Tensor,
        *,
        seq_dim: int = -2,
        length: Length | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Move keys that are already rotated by `delta` positions: a number, or one per row or token."""
        self._require_length("shift", length)
        positions = _per_token(delta, *batch_and_seq(k, seq_dim, "k"), k.device)
        angles = self._angles(k, positions, 0, seq_dim, length, unit=True)
        return rotate(k, None, angles, self._geometry, seq_dim, inplace)[0]

    def cos_sin(
        self, positions: Tensor, *, length: Length | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Rows for `apply_rotary`, (..., rotary_dim // 2), times `attention_factor`.

        Frequencies that differ by head give (batch or 1, heads, seq, rotary_dim // 2).
        """
        self._require_length("cos_sin", length)
        check_position_values("positions", positions)
        if positions.ndim > 3 or (positions.ndim == 3 and positions.shape[0] != self.num_axes):
            raise ValueError(
                f"positions has shape {tuple(positions.shape)}; expected (seq,), (batch, seq) "
                f"or (axes, batch, seq) with {self.num_axes} axes"
            )
        if self._inv_freq is not None and length is None and positions.ndim < 3:
            cos, sin = self._inv_freq.look_up(widen(positions), dtype)
            return cos, sin
        spread = by_axis(widen(positions))
        if length is not None:
            check_length(length, spread.shape[1] if positions.ndim > 1 else None, spread.shape[2])
        cos, sin = self._source.rows(spread, length, self.learned_frequencies, dtype)
        if cos.ndim == 3 and positions.ndim < 2 and cos.shape[0] == 1:
            return cos.view(*positions.shape, cos.shape[-1]), sin.view(*positions.shape, sin.shape[-1])
        return cos, sin

    def frequencies(self, length: float | None = None) -> Tensor:
        """Radians per position for each pair, in float64. No `length` means the trained length."""
        return self._source.scaled(torch.device("cpu"), length, self.learned_frequencies).clone()

    def _angles(
        self,
        x: Tensor,
        positions: Tensor | None,
        offset: Offset,
        seq_dim: int,
        length: Length | None,
        unit: bool = False,
    ) -> Angles:
        """`unit` leaves the attention factor out."""
        simple = type(offset) is int and -MAX_OFFSET <= offset <= MAX_OFFSET
        if simple and self._inv_freq is not None and not getattr(positions, "requires_grad", False):
            return PositionAngles(self._source.unit if unit else self._inv_freq, positions, offset)  # type: ignore[arg-type]
        batch, seq = batch_and_seq(x, seq_dim)
        if not simple:
            positions, offset = resolve_positions(positions, offset, batch, seq, x.device, self.num_axes), 0
        elif positions is not None:
            check_positions(positions, batch, seq, self.num_axes)
        if length is not None:
            check_length(length, batch, seq)
        learned = self._parameters["learned_frequencies"]
        return self._source.angles(x, batch, seq, positions, cast(int, offset), length, learned, unit)

    def _require_length(self, method: str, length: Length | None) -> None:
        if self.reads_length and length is None:
            raise ValueError(
                f"length=None, but {type(self.scaling).__name__} depends on the length and {method}() sees only "
                "one side; pass length=, the largest position + 1, and the same for queries and keys"
            )

    def check_attention(self, dim: int, num_heads: int, head_dim: int, causal: bool) -> None:
        check_fits(self, "head_dim", head_dim)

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
        if self.reads_length:
            return super().encode_qk(q, k, positions, offset, q_norm, k_norm)
        norms = None if q_norm is None and k_norm is None else (_norm("q", q_norm, q), _norm("k", k_norm, k))
        angles = self._angles(q, positions, offset, -2, None)
        return rotate(q, k, angles, self._geometry, -2, False, norms, k_out)

    def encode_with_length(self, x: Tensor, positions: Tensor, length: Tensor) -> Tensor:
        return self.rotate(x, positions, length=length)

    def reset_parameters(self) -> None:
        if self.learned_frequencies is not None:
            initial = self._source.unscaled().to(
                self.learned_frequencies.device, self.learned_frequencies.dtype
            )
            with torch.no_grad():
                self.learned_frequencies.copy_(distributed_like(initial, self.learned_frequencies))

    def _apply(self, fn: Any, recurse: bool = True) -> "RotaryEmbedding":
        def keep_precision(tensor: Tensor) -> Tensor:
            result: Tensor = fn(tensor)
            return tensor.to(result.device, torch.float32) if result.itemsize < 4 else result

        return super()._apply(keep_precision, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in ("inv_freq", "freqs"):  # buffers of transformers and of rotary-embedding-torch
            if prefix + name in state_dict:
                self._source.check_stored(prefix + name, state_dict.pop(prefix + name), errors=args[-1])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        """Plain settings only, so that a pickled model does not depend on how tables are kept."""
        state = super().__getstate__()
        return {
            name: state[name]
            for name in state
            if name not in ("_geometry", "_source", "_inv_freq", "_shortcut")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._derive()


def _norm(name: str, module: nn.RMSNorm | None, x: Tensor) -> Norm | None:
    if module is None:
        return None
    if getattr(type(module), "forward", None) is not nn.RMSNorm.forward:
        raise TypeError(
            f"{name}_norm is a {type(module).__name__}; expected torch.nn.RMSNorm. Apply any other norm first"
        )
    weight, eps = module.weight, module.eps
    if weight is None:
        weight = torch.ones(module.normalized_shape, dtype=x.dtype, device=x.device)
    return Norm(weight, torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps)


def _per_token(delta: float | Tensor, batch: int, seq: int, device: torch.device) -> Tensor:
    if isinstance(delta, float):
        return torch.full((seq,), delta, dtype=torch.float64, device=float64_device(device))
    if not isinstance(delta, Tensor):
        whole = check_int("delta", delta, -MAX_OFFSET, MAX_OFFSET) if is_eager() else delta
        return torch.full((seq,), whole, device=device)
    check_position_values("delta", delta)
    if delta.ndim == 1 and delta.shape[0] == batch:
        if batch == seq > 1:
            raise ValueError(
                f"delta has shape ({batch},), which could be per row or per token; pass ({batch}, 1) or (1, {seq})"
            )
        delta = delta[:, None]
    return delta.expand(*delta.shape[:-1], seq) if delta.ndim == 0 or delta.shape[-1] == 1 else delta
