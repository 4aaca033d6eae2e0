"""The biases as FlexAttention's `score_mod`, against our own attention. Only its forward pass runs on a CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import torch_rope as tr
from torch_rope.attention import Visibility, attend

BIASES = {
    "alibi": lambda: tr.ALiBi(6, max_bias=4.0, scale=2.0),
    "t5": lambda: tr.T5Bias(6, num_buckets=8, max_distance=12),
    "t5 decoder": lambda: tr.T5Bias(6, bidirectional=False),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("cached", [0, 25])
@torch.no_grad()
def test_flex_attention_agrees_with_ours(name, cached):
    torch.compiler.reset()
    encoding, (q, k, v) = BIASES[name](), torch.randn(3, 2, 6, 40, 16)
    for weight in encoding.parameters():
        weight.normal_()
    q, k, v = q[:, :, cached:], k[:, :3], v[:, :3]
    expected = attend(q, k, v, Visibility(False, positions=torch.arange(40)[None]), 0.25, encoding)
    assert_close(flex_attention(q, k, v, encoding.score_mod(cached), enable_gqa=True), expected)


def test_a_bias_with_hooks_has_no_score_mod():
    encoding = tr.ALiBi(2)
    encoding.register_forward_hook(lambda module, args, out: 2 * out)
    with pytest.raises(ValueError, match="would skip"):
        encoding.score_mod()
