"""Cross-attention, against torch.nn's, and a small encoder-decoder built from the blocks."""

import pytest
import torch
from oracle import ENCODINGS
from torch import nn
from torch.testing import assert_close

import torch_rope as tr

MASK = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])


@pytest.mark.parametrize("queries", [1, 3, 300])
@pytest.mark.parametrize("by_query", [False, True])
def test_it_agrees_with_multihead_attention_whatever_stands_at_padding(queries, by_query):
    ours = tr.Attention(32, 4, context_dim=12).double()
    theirs = nn.MultiheadAttention(32, 4, bias=False, kdim=12, vdim=12, batch_first=True).double()
    theirs.q_proj_weight, theirs.k_proj_weight, theirs.v_proj_weight = (
        side.weight for side in (ours.q_proj, ours.k_proj, ours.v_proj)
    )
    theirs.out_proj.weight = ours.o_proj.weight
    x, context = torch.randn(2, queries, 32).double(), torch.randn(2, 5, 12).double()
    allowed = (torch.rand(2, 4, queries, 5) > 0.4).index_fill(3, torch.tensor(1), True) if by_query else None
    hidden = ~allowed.flatten(0, 1) if by_query else None
    expected = theirs(x, context, context, key_padding_mask=MASK == 0, attn_mask=hidden)[0]
    spoiled = context.masked_fill(MASK[..., None] == 0, torch.nan)
    actual = ours(x, context=spoiled, context_mask=MASK, attention_mask=allowed)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(out.square().sum(), list(ours.parameters())) for out in (actual, expected))
    )


@pytest.mark.parametrize("name", ["none", "sinusoidal", "learned"])
@torch.no_grad()
def test_a_cache_projects_its_context_once_and_follows_select_and_crop(name):
    block, cache = tr.Attention(32, 4, encoding=ENCODINGS[name](), num_kv_heads=2, qk_norm=True), tr.KVCache()
    x, context, rows = torch.randn(2, 4, 32), torch.randn(2, 5, 32), torch.tensor([1, 1, 0])
    expected, projections = block(x, context=context, context_mask=MASK), []
    block.k_proj.register_forward_hook(lambda *call: projections.append(1))
    assert_close(block(x[:, :2], context=context, context_mask=MASK, cache=cache), expected[:, :2])
    assert_close(block(x[:, 2:], context=context, cache=cache), expected[:, 2:])
    cache.select(rows)
    cache.crop(-2)
    assert_close(
        block(x[rows, 2:3], context=context[rows], context_mask=MASK[rows], cache=cache), expected[rows, 2:3]
    )
    assert_close(block(x[rows, 3:], cache=cache), expected[rows, 3:])
    assert len(projections) == 1
    for other, mask in (
        (context[rows] + 1, None),
        (context[rows, :4], None),
        (context[rows], torch.ones(3, 5)),
    ):
        with pytest.raises(ValueError, match="another context"):
            block(x[rows], context=other, context_mask=mask, cache=cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_context_that_was_overwritten_is_noticed(mode):
    block, cache = tr.Attention(32, 4), tr.KVCache()
    with mode():
        x, context = torch.randn(2, 1, 32), torch.randn(2, 5, 32)
        assert_close(block(x, context=context, cache=cache), block(x, context=context, cache=cache))
        with pytest.raises(ValueError, match="another context"):
            block(x, context=context.add_(1), cache=cache)


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"encoding": tr.RotaryEmbedding(8)}, {}, "two sequences have none"),
        ({"encoding": tr.ALiBi(4)}, {}, "two sequences have none"),
        ({"causal": True}, {}, "order the tokens"),
        ({"sliding_window": 2}, {}, "order the tokens"),
        ({}, {"context": torch.zeros(1, 5, 32)}, "context is"),
        ({}, {"context_mask": MASK[:, :4]}, "context_mask has shape"),
        ({}, {"context_mask": (MASK - 1) * 1e9}, "context_mask == 0"),
        ({}, {"context": None, "context_mask": MASK}, "no context"),
        ({"context_dim": 8}, {"context": None}, "pass context="),
    ],
)
def test_what_has_no_meaning_is_refused(settings, call, message):
    with pytest.raises(ValueError, match=message):
        tr.Attention(32, 4, **settings)(torch.zeros(2, 3, 32), **{"context": torch.zeros(2, 5, 32)} | call)


def test_it_compiles_with_a_cache():
    block, x, context, cache = tr.Attention(32, 4), torch.randn(2, 3, 32), torch.randn(2, 5, 32), tr.KVCache()
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        steps = [compiled(step, context=context, context_mask=MASK, cache=cache) for step in x.split(1, 1)]
        assert_close(torch.cat(steps, 1), block(x, context=context, context_mask=MASK))


class Copier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions, self.head = (
            nn.Embedding(8, 32),
            tr.SinusoidalEmbedding(32),
            nn.Linear(32, 8),
        )
        self.encoder = tr.Attention(32, 4, encoding=tr.RotaryEmbedding(8))
        self.decoder = tr.Attention(32, 4, encoding=tr.RotaryEmbedding(8), causal=True)
        self.cross = tr.Attention(32, 4, encoding=self.positions)

    def encode(self, source):
        x = self.positions(self.embed(source))
        return x + self.encoder(x)

    def forward(self, target, memory, cache=None):
        x = self.embed(target)
        x = x + self.decoder(x, cache=cache and cache.layer(0))
        return self.head(x + self.cross(x, context=memory, cache=cache and cache.layer(1)))


def test_an_encoder_decoder_learns_to_copy_and_decodes_from_its_cache():
    model = Copier()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(400):
        source = torch.randint(1, 8, (32, 6))
        logits = model(nn.functional.pad(source, (1, -1)), model.encode(source))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.mT, source).backward()
        optimizer.step()
    source, cache, tokens = torch.randint(1, 8, (16, 6)), tr.KVCache(), [torch.zeros(16, 1).long()]
    with torch.no_grad():
        memory = model.encode(source)
        for _ in range(6):
            tokens.append(model(tokens[-1], memory, cache).argmax(-1))
    assert torch.equal(torch.cat(tokens[1:], 1), source)
