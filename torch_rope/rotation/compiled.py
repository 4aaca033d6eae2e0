"""How torch.compile meets the rotation: as one operator, which it takes apart after reading the model's Python.

Had it read our Python too, it would check every function that it passed through, on each call of the graph.
"""

from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor

from torch_rope._core.angles import Angles, CosSin, InvFreq, PositionAngles
from torch_rope._core.compat import is_eager, is_known
from torch_rope.rotation.autograd import route
from torch_rope.rotation.backends import forced, kernel_for
from torch_rope.rotation.call import Geometry, Norm, Norms, Pair, Rotation, batch_and_seq
from torch_rope.rotation.operator import library
from torch_rope.version import __version__

# Up to here, the compiler's own code saves more by fusing and by needing no Python than the kernel gains.
_MAX_FUSED_ELEMENTS = 2**16

library.define(
    "rotary(Tensor q, Tensor? k, Tensor[] angles, SymInt offset, str text, int seq_dim, "
    "Tensor?[] weights, float[] eps, str? backend) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def spell(geometry: Geometry, inv_freq: InvFreq | None) -> str:
    """The fixed settings as one constant. The version keeps an upgrade from finding stale graphs on disk."""
    fields = " ".join([str(index(value)) for value in geometry])
    return f"{__version__}|{fields}|{inv_freq.text if inv_freq else ''}"


def _read(text: str) -> tuple[Geometry, InvFreq | None]:
    _, fields, inv_freq = text.split("|")
    head_dim, rotary_dim, start, interleaved, _ = map(int, fields.split())
    geometry = Geometry(head_dim, rotary_dim, start, bool(interleaved))
    return geometry, InvFreq.from_text(inv_freq) if inv_freq else None


def rotate_compiled(
    q: Tensor, k: Tensor | None, angles: Angles, geometry: Geometry, seq_dim: int, norms: Norms | None
) -> Pair:
    weights = [norm and norm.weight for norm in norms or ()]
    inv_freq, offset = (angles.inv_freq, angles.offset) if isinstance(angles, PositionAngles) else (None, 0)
    eps = [norm.eps if norm else 0.0 for norm in norms or ()]
    return call_operator(q, k, angles.tensors(), offset, spell(geometry, inv_freq), seq_dim, weights, eps)


def call_operator(
    q: Tensor,
    k: Tensor | None,
    angles: Sequence[Tensor],
    offset: int,
    text: str,
    seq_dim: int,
    weights: Sequence[Tensor | None],
    eps: Sequence[float],
) -> Pair:
    results = _operator(q, k, angles, offset, text, int(seq_dim), weights, eps, forced.backend)
    return results[0], None if k is None else results[1]


def _take_apart(
    q: Tensor,
    k: Tensor | None,
    given: list[Tensor],
    offset: int,
    text: str,
    seq_dim: int,
    weights: list[Tensor | None],
    eps: list[float],
    backend: str | None,
) -> list[Tensor]:
    geometry, inv_freq = _read(text)
    angles = (
        CosSin(*given) if inv_freq is None else PositionAngles(inv_freq, given[0] if given else None, offset)
    )
    norms = [None if weight is None else Norm(weight, eps[side]) for side, weight in enumerate(weights)]
    small = is_known(batch_and_seq(q, seq_dim)[1] == 1) or is_known(q.numel() <= _MAX_FUSED_ELEMENTS)
    compiled = not is_eager() and (backend or ("torch" if small else kernel_for(q))) != "torch"
    rotation = Rotation(geometry, seq_dim, backend, False, compiled)
    results = route(q, k, angles, rotation, (norms[0], norms[1]) if norms else None)
    return [x for x in results if x is not None]


library.impl("rotary", _take_apart, "CompositeImplicitAutograd")
_operator = torch.ops.torch_rope.rotary.default
