"""`swap` on models that users write, against the same models with the encoding written in."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_rope import swap

DIM, HEADS, LIMIT = 32, 4, 16
TOKENS = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(0))


def turned(x, angles):
    pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
    return torch.cat((pairs.real, pairs.imag), -1)


def sinusoids(length):
    angles = torch.arange(length)[:, None] / 10_000 ** (torch.arange(0, DIM, 2) / DIM)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(1)


class SelfAttention(nn.Module):
    def __init__(self, style, causal):
        super().__init__()
        self.qkv, self.out, self.style, self.causal = (
            nn.Linear(DIM, 3 * DIM),
            nn.Linear(DIM, DIM),
            style,
            causal,
        )
        self.angles = self.slopes = None

    def forward(self, x, past=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.angles is not None:
            q, k = (turned(each, self.angles[: x.shape[1]]) for each in (q, k))
        if past is not None:
            k, v = past[self] = [
                torch.cat(pair, 2) for pair in zip(past.get(self, (k[:, :, :0],) * 2), (k, v), strict=True)
            ]
        if self.style == "sdpa" and self.slopes is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal and x.shape[1] > 1)
            return self.out(mixed.transpose(1, 2).flatten(2))
        scores = (
            torch.einsum("b h i d, b h j d -> b h i j", q, k)
            if self.style == "einsum"
            else q @ k.transpose(-2, -1)
        )
        distance = torch.arange(k.shape[2])[-q.shape[2] :, None] - torch.arange(k.shape[2])
        scores = scores / math.sqrt(q.shape[-1])
        if self.slopes is not None:
            scores = scores - self.slopes[:, None, None] * distance.abs()
        scores = scores.masked_fill(distance < 0, -math.inf) if self.causal else scores
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, style, causal=True):
        super().__init__()
        self.norm, self.attn, self.mlp = nn.LayerNorm(DIM), SelfAttention(style, causal), nn.Linear(DIM, DIM)

    def forward(self, x, past=None):
        x = x + self.attn(self.norm(x), past)
        return x + self.mlp(x).tanh()


class GPT(nn.Module):
    def __init__(self, style="sdpa", sliced=False):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(block_size=LIMIT)
        blocks = nn.ModuleList(Block(style) for _ in range(2))
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(20, DIM), "h": blocks})
        self.sliced = sliced
        if sliced:
            self.where = nn.Parameter(torch.randn(1, LIMIT, DIM))
        else:
            self.transformer["wpe"] = nn.Embedding(LIMIT, DIM)

    @property
    def table(self):
        return self.where if self.sliced else self.transformer.wpe.weight

    def forward(self, idx, targets=None, past=None, start=0):
        length = idx.shape[1]
        assert length <= self.config.block_size
        rows = (
            self.where[:, start : start + length]
            if self.sliced
            else self.transformer.wpe(torch.arange(length) + start)
        )
        x = self.transformer.wte(idx) + rows
        for block in self.transformer.h:
            x = block(x, past)
        return x


def written_in(model, kind, angles):
    reference = copy.deepcopy(model)
    reference.table.data.zero_()
    if kind == "sinusoidal":
        reference.table.data += sinusoids(LIMIT)
    for each in reference.modules():
        if isinstance(each, SelfAttention):
            each.angles = angles if kind == "rotary" else None
            each.slopes = 2.0 ** -(2 * torch.arange(1, 5)) if kind == "alibi" else None
    return reference


@pytest.mark.parametrize("kind", ["rotary", "sinusoidal", "alibi", "none"])
@pytest.mark.parametrize(("style", "sliced"), [("sdpa", False), ("matmul", True), ("einsum", False)])
@torch.no_grad()
def test_a_small_gpt(style, sliced, kind):
    model = GPT(style, sliced)
    expected = written_in(model, kind, torch.arange(LIMIT)[:, None] * 10_000 ** -(torch.arange(4) / 4))(
        TOKENS
    )
    assert "had a learned table" in str(swap(model, kind))
    assert_close(model(TOKENS), expected)
    past = {}
    model(TOKENS[:, :11], past=past)
    assert_close(model(TOKENS[:, 11:], past=past, start=11), expected[:, 11:])
    assert_close(pickle.loads(pickle.dumps(model)).double()(TOKENS).float(), expected)
    twin = GPT(style, sliced)
    swap(twin, kind)
    twin.load_state_dict(model.state_dict())
    if not (sliced and kind == "sinusoidal"):
        assert_close(model(TOKENS.repeat(1, 12))[:, :12], expected)
        assert model.config.block_size == LIMIT


@pytest.mark.parametrize("sliced", [False, True])
def test_every_kind_follows_every_other(sliced):
    model = GPT(sliced=sliced)
    for kind in ("t5", "sinusoidal", "alibi", "learned", "none", "rotary"):
        swap(model, kind)
        model(TOKENS).sum().backward()
        assert all(each.grad is not None for each in model.parameters())
    direct = GPT(sliced=sliced)
    swap(direct, "rotary")
    assert_close(model(TOKENS), direct(TOKENS))
    assert model.state_dict().keys() == direct.state_dict().keys()


@pytest.mark.parametrize(("style", "kind"), [("sdpa", "rotary"), ("sdpa", "t5"), ("matmul", "alibi")])
def test_it_compiles_whole(style, kind):
    model = GPT(style)
    swap(model, kind)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(TOKENS), model(TOKENS))


class PositionalEncoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("pe", sinusoids(LIMIT)[:, None])

    def forward(self, x):
        return x + self.pe[: x.size(0)]


class Translator(nn.Module):
    def __init__(self, positions):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.positions = nn.Embedding(20, DIM), positions
        self.transformer = nn.Transformer(DIM, HEADS, 1, 1, 32, dropout=0.0)

    def forward(self, source, target):
        return self.transformer(*(self.positions(self.embed(each)) for each in (source, target)))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("kind", ["rotary", "alibi", "none"])
def test_torch_layers_behind_a_positional_encoding(kind):
    model, reference = Translator(PositionalEncoding()), Translator(nn.Identity())
    assert not swap(model, "sinusoidal").changed
    assert "had a sinusoidal encoding" in str(swap(model, kind))
    swap(reference.transformer, kind)
    source = TOKENS.repeat(1, 2).T
    assert_close(model(source, TOKENS.T), reference(source, TOKENS.T))


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.prefix = nn.Conv2d(3, DIM, 4, 4), nn.Parameter(torch.randn(1, 2, DIM))
        self.table = nn.Parameter(torch.randn(1, 11, DIM))
        self.blocks, self.reentrant = nn.Sequential(Block("sdpa", False), Block("sdpa", False)), None

    def forward(self, image):
        x = self.patches(image).flatten(2).mT
        x = torch.cat((self.prefix.expand(len(x), -1, -1), x), 1) + self.table
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def test_a_small_vit_turns_by_row_and_column():
    model, image = ViT(), torch.randn(2, 3, 4, 36)
    cells = torch.tensor([[0, 0], [0, 0], *([0, column] for column in range(9))])
    reference = written_in(model, "rotary", (cells[:, :, None] * 100 ** -(torch.arange(2) / 2)).flatten(1))
    swap(model, "rotary")
    assert_close(model(image), reference(image))
    assert model(torch.randn(1, 3, 20, 28)).shape[1] == 37


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["rotary", "sinusoidal"])
def test_checkpointing_keeps_each_images_grid(kind, reentrant):
    model, images = ViT(), [torch.randn(1, 3, 8, 16), torch.randn(1, 3, 16, 8)]
    swap(model, kind)
    gradients = []
    for model.reentrant in (None, reentrant):
        model.zero_grad()
        sum(model(each).square().sum() for each in images).backward()
        gradients.append(model.patches.weight.grad)
    assert_close(*gradients)


def test_a_table_that_starts_as_zeros_is_found():
    model = ViT()
    model.table.data.zero_()
    assert swap(model, "rotary").changed["table"] == "removed"
    assert "table" not in dict(model.named_parameters())


def test_a_model_without_values_is_refused():
    with pytest.raises(ValueError, match="load the weights first"):
        swap(GPT().to("meta"), "rotary")


class Computed(GPT):
    def forward(self, idx):
        return self.transformer.h[0](self.transformer.wte(idx) + sinusoids(idx.shape[1]))


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (Computed, "rotary", "no one table is the cause"),
        (
            lambda: written_in(GPT(), "rotary", torch.rand(LIMIT, 4)),
            "alibi",
            "queries and keys of .* depend on",
        ),
        (lambda: written_in(GPT(), "alibi", None), "rotary", "scores of .* depend on position"),
        (ViT, "alibi", "patches have two"),
    ],
)
def test_positions_that_cannot_be_taken_out_are_refused(build, kind, message):
    model = build()
    before = [(type(each), sorted(vars(each))) for each in model.modules()], copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        swap(model, kind)
    assert [(type(each), sorted(vars(each))) for each in model.modules()] == before[0]
    assert_close(model.state_dict(), before[1])
