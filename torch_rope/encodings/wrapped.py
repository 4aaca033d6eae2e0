"""The base of encodings that rotate q and k and then change the scores."""

from torch import Tensor, nn

from torch_rope._core.inputs import Offset
from torch_rope.encodings.base import PositionEncoding
from torch_rope.encodings.rotary import RotaryEmbedding


class WrappedRotary(PositionEncoding):
    acts_on_scores = True

    def __init__(self, rope: RotaryEmbedding) -> None:
        super().__init__()
        self.rope, self.head_dim = rope, rope.head_dim
        self.softmax_scale_factor = rope.softmax_scale_factor

    def check_attention(self, dim: int, num_heads: int, head_dim: int, causal: bool) -> None:
        self.rope.check_attention(dim, num_heads, head_dim, causal)
        if not causal:
            raise ValueError(f"causal=False, but {type(self).__name__} is defined for earlier keys only")

    def encode_qk(
        self,
        q: Tensor,
        k: Tensor,
        positions: Tensor | None,
        offset: Offset,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        k_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self.rope.encode_qk(q, k, positions, offset, q_norm, k_norm, k_out)
