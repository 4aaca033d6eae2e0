"""Attention blocks that take any position encoding."""

from torch_rope.attention.block import Attention
from torch_rope.attention.cache import KVCache
from torch_rope.attention.core import attend
from torch_rope.attention.latent import LatentAttention
from torch_rope.attention.linear import LinearAttention
from torch_rope.attention.transformer import Transformer
from torch_rope.attention.visibility import Visibility

__all__ = [
    "Attention",
    "KVCache",
    "LatentAttention",
    "LinearAttention",
    "Transformer",
    "Visibility",
    "attend",
]
