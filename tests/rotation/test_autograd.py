"""Checkpointing, higher derivatives and torch.func, for attention with every encoding."""

import pytest
import torch
from oracle import ENCODINGS, make_block
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_rope as tr

every_encoding = pytest.mark.parametrize("name", ENCODINGS)


def inputs(*shape):
    return torch.randn(*shape, 32, dtype=torch.float64, requires_grad=True)


@every_encoding
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    block, x = make_block(name), inputs(2, 9)
    leaves = [x, *block.parameters()]
    expected = torch.autograd.grad(block(x).square().sum(), leaves)
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    assert_close([leaf.grad for leaf in leaves], list(expected))


@every_encoding
@sdpa_kernel(SDPBackend.MATH)
def test_second_derivatives_and_forward_mode(name):
    block, x = make_block(name), inputs(1, 9)
    assert torch.autograd.gradcheck(block, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(block, x, fast_mode=True)


@every_encoding
@sdpa_kernel(SDPBackend.MATH)
def test_vmap_jvp_and_per_sample_gradients(name):
    block, x, tangent = make_block(name, sliding_window=6), inputs(3, 1, 9), inputs(1, 9)
    positions, mask = (
        torch.randint(1, 4, (3, 9)).cumsum(-1),
        torch.arange(9) >= torch.arange(3)[:, None, None],
    )

    def call(x, positions, mask):
        return block(x, positions, attention_mask=mask)

    assert_close(torch.vmap(call)(x, positions, mask)[:, 0, 2:], call(x[:, 0], positions, mask[:, 0])[:, 2:])
    expected = (block(x[0] + 1e-6 * tangent) - block(x[0] - 1e-6 * tangent)) / 2e-6
    assert_close(torch.func.jvp(block, (x[0],), (tangent,))[1], expected)
    per_sample = torch.vmap(torch.func.grad(lambda row: block(row).square().sum()))(x)
    assert_close(per_sample, torch.autograd.grad(block(x[:, 0]).square().sum(), x)[0])


def test_a_repeated_call_notices_a_new_context():
    """The same shapes as a call that has been planned, but now with more to keep track of."""
    rope, x = tr.RotaryEmbedding(32), inputs(1, 2, 3)
    plain = x.detach()
    with torch.no_grad():
        expected, _ = rope.rotate(plain), rope.rotate(x)
    assert rope.rotate(x).requires_grad
    assert torch.equal(rope.rotate(plain), expected)
    with forward_ad.dual_level():
        assert_close(
            forward_ad.unpack_dual(rope.rotate(forward_ad.make_dual(plain, plain))).tangent, expected
        )
    assert_close(rope.rotate(torch._neg_view(plain)), -expected)
    with torch.inference_mode():
        assert rope.rotate(plain).is_inference()
    assert not rope.rotate(plain).is_inference()

    class Tagged(torch.Tensor):
        pass

    assert type(rope.rotate(plain.as_subclass(Tagged))) is Tagged


def test_a_gradient_with_no_memory():
    x = inputs(1, 2, 3)
    tr.RotaryEmbedding(32).rotate(x).sgn().sum().backward()  # sgn's gradient is a storage-less zero
    assert not x.grad.any()


def test_positions_changed_before_backward_are_noticed():
    positions = torch.arange(3)
    out = tr.RotaryEmbedding(32).rotate(inputs(1, 2, 3), positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
