"""Input that could be misread gives what the user means, or is refused."""

import pytest
import torch
from oracle import ENCODINGS, make_block
from torch.testing import assert_close

import torch_rope as tr
from torch_rope import scaling
from torch_rope.positions import grid_positions, positions_from_mask

ROPE = tr.RotaryEmbedding(8)
BLOCKS = {name: lambda name=name: make_block(name, torch.float32) for name in ENCODINGS} | {
    "bidirectional": lambda: make_block("rotary", torch.float32, causal=False),
    "linear": lambda: tr.LinearAttention(32, 4, encoding=ROPE, causal=True),
    "latent": lambda: tr.LatentAttention(32, 4, encoding=ROPE, causal=True, kv_rank=8, rope_dim=8),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_what_stands_at_padding_reaches_no_output_and_no_gradient(name, junk):
    block, x, mask = (
        BLOCKS[name](),
        torch.randn(2, 7, 32),
        torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 0]]),
    )
    positions = positions_from_mask(mask)
    spoiled = x.masked_fill(mask[..., None] == 0, junk), positions.masked_fill(mask == 0, -(10**9))
    outs = [block(*inputs, attention_mask=mask) for inputs in (spoiled, (x, positions))]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), list(block.parameters())) for out in outs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_additive_mask_is_refused_even_where_it_hides_nothing(dtype):
    block, x, model = BLOCKS["rotary"](), torch.randn(2, 5, 32), tr.Transformer(9, 32, 4, 1)
    additive = torch.zeros(2, 5, dtype=dtype)
    for call in (
        lambda: block(x, attention_mask=additive),
        lambda: model(additive.long(), attention_mask=additive),
        lambda: positions_from_mask(additive),
    ):
        with pytest.raises(ValueError, match="attention_mask == 0"):
            call()
    assert_close(block(x, attention_mask=additive == 0), block(x))
    assert_close(block(x, attention_mask=additive + 1), block(x))


def test_a_compiled_call_refuses_an_additive_mask_too():
    torch.compiler.reset()
    compiled = torch.compile(positions_from_mask, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="not an additive mask"):
        compiled(torch.tensor([[0.0, -1e9]]))


def test_a_mask_is_checked_under_vmap_and_grad():
    masks = torch.tensor([[0.0, 1, 1], [1, 1, 1]])
    assert torch.vmap(positions_from_mask)(masks).tolist() == [[0, 0, 1], [0, 1, 2]]
    with pytest.raises(RuntimeError, match="not an additive mask"):
        torch.vmap(positions_from_mask)(masks.log())
    block = BLOCKS["rotary"]()
    with pytest.raises(RuntimeError, match="not an additive mask"):
        torch.func.grad(lambda x: block(x, attention_mask=masks.log()).sum())(torch.ones(2, 3, 32))


GRIDS = {
    "axial": lambda: tr.RotaryEmbedding.axial(8),
    "video": lambda: tr.RotaryEmbedding.axial(8, (4, 2, 2)),
    "mixed": lambda: tr.RotaryEmbedding.mixed(8, 4),
    "sinusoidal": lambda: tr.SinusoidalEmbedding(32, num_axes=2),
}


@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("positions", [None, torch.arange(4), torch.arange(12).view(3, 4)])
def test_a_grid_encoding_needs_its_grid(name, positions):
    encoding, x, q = GRIDS[name](), torch.randn(3, 4, 32), torch.randn(3, 4, 4, 8)
    block = tr.Attention(32, 4, encoding=encoding)
    calls = [lambda: block(x, positions), lambda: block(x, positions, cu_seqlens=torch.tensor([0, 5, 12]))]
    calls.append(lambda: tr.Transformer(9, 32, 4, 1, encoding=encoding)(torch.ones(3, 4).long(), positions))
    if name == "sinusoidal":
        calls.append(lambda: encoding(x, positions))
    else:
        calls += [
            lambda: encoding(q, q, positions),
            lambda: encoding.rotate(q, positions),
            lambda: encoding.shift(q, 1),
        ]
    if positions is not None:
        calls.append(lambda: (encoding.rows if name == "sinusoidal" else encoding.cos_sin)(positions))
    for call in calls:
        with pytest.raises(ValueError, match="grid_positions"):
            call()


RULES = [
    scaling.NTK(4),
    scaling.YaRN(4, 16),
    scaling.DynamicNTK(2, 8),
    scaling.Proportional(0.5),
    scaling.Linear(2),
]


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("widths", [(64, 64), (16, 56, 56)])
def test_each_axis_is_scaled_like_an_encoding_of_its_own(rule, widths):
    rope = tr.RotaryEmbedding.axial(128, widths, interleaved=True, scaling=rule)
    x, grid = torch.randn(1, 2, 2 ** len(widths), 128), grid_positions((2,) * len(widths)) * 7
    expected = [
        tr.RotaryEmbedding(part.shape[-1], 100.0, interleaved=True, scaling=rule).rotate(
            part, axis, length=30
        )
        for part, axis in zip(x.split(widths, -1), grid, strict=True)
    ]
    assert_close(rope.rotate(x, grid, length=30), torch.cat(expected, -1))


def test_mixed_frequencies_are_scaled_as_the_axial_ones_that_they_began_as():
    speeds = tr.RotaryEmbedding.mixed(16, 3, scaling=scaling.NTK(4)).frequencies().norm(dim=0)
    assert_close(speeds, tr.RotaryEmbedding(8, 10.0, scaling=scaling.NTK(4)).frequencies().repeat(3, 2))


@pytest.mark.parametrize("widths", [(), (3, 5), (8, 10)])
def test_axis_widths_that_do_not_fit_are_refused(widths):
    with pytest.raises(ValueError, match="count channels"):
        tr.RotaryEmbedding.axial(16, widths)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged, torch.sparse_coo])
def test_a_nested_or_sparse_tensor_is_an_error_after_a_plain_call(layout):
    x = torch.randn(2, 2, 3, 8)
    ROPE(x, x + 1)
    odd = x.to_sparse() if layout is torch.sparse_coo else torch.nested.nested_tensor(list(x), layout=layout)
    for call in (lambda: ROPE(odd, x), lambda: ROPE(x, odd), lambda: ROPE.rotate(odd, inplace=True)):
        with pytest.raises(TypeError, match="nested or sparse"):
            call()
