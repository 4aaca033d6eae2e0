"""The rotation itself. `reference.py` defines it; `dispatch.py` picks who computes it."""

from torch_rope._cpu.decode import attend_one
from torch_rope.rotation.additive import AddWaves
from torch_rope.rotation.backends import backend_for, use_backend
from torch_rope.rotation.call import Geometry, Norm, Norms, batch_and_seq
from torch_rope.rotation.dispatch import rotate
from torch_rope.rotation.shortcut import Shortcut

__all__ = [
    "AddWaves",
    "Geometry",
    "Norm",
    "Norms",
    "Shortcut",
    "attend_one",
    "backend_for",
    "batch_and_seq",
    "rotate",
    "use_backend",
]
