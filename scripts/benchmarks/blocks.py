"""Attention with each kind of mask and encoding, beside transformers or a block written by hand."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half
from transformers.models.t5.modeling_t5 import T5Attention

import torch_rope as tr
from benchmarks.attention import our_step, qwen3_blocks
from benchmarks.harness import Case, training

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
sdpa = F.scaled_dot_product_attention


def cases(tokens: int) -> Iterator[Case]:
    for group in (_masks, _scores, _linear, _latent, _qwen3):
        yield from group(tokens)


class ByHand(nn.Module):
    """A block as people write it, with the weights of ours. It checks nothing, and its tables are ready-made."""

    def __init__(self, block: nn.Module, attend: Attend) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = block.q_proj, block.k_proj, block.v_proj, block.o_proj
        self.attend = attend

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (side(x).view(*x.shape[:2], 6, 32).transpose(1, 2) for side in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


def _rotation(tokens: int) -> Callable[..., tuple[Tensor, Tensor]]:
    """transformers' rotation of q and k, with rows from a table."""
    cos, sin = (row.repeat(1, 2) for row in tr.RotaryEmbedding(32).cos_sin(torch.arange(2 * tokens)))

    def rotate(q: Tensor, k: Tensor, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return apply_rotary_pos_emb(
            q, k, *([row[: q.shape[2]] if ids is None else row[ids] for row in (cos, sin)]), unsqueeze_dim=-3
        )

    return rotate


def _causal(tokens: int) -> Tensor:
    return torch.ones(tokens, tokens, dtype=torch.bool).tril()


def _masks(tokens: int) -> Iterator[Case]:
    rope, rotate = tr.RotaryEmbedding(32), _rotation(tokens)
    x = torch.randn(1, tokens, 192, requires_grad=True)
    block, windowed = (tr.Attention(192, 6, encoding=rope, causal=True, sliding_window=w) for w in (None, 96))
    bounds = torch.tensor([*range(0, tokens, 5 if tokens < 20 else 11), tokens])
    mask = (torch.arange(tokens) > 1).long()[None]

    def looped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sizes = bounds.diff().tolist()
        qkv = (*rotate(q, k, torch.cat([torch.arange(size) for size in sizes])), v)
        pieces = zip(*(side.split(sizes, 2) for side in qkv), strict=True)
        return torch.cat([sdpa(*piece, is_causal=True) for piece in pieces], 2)

    def by_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ids = torch.repeat_interleave(bounds.diff())
        return sdpa(*rotate(q, k, torch.arange(tokens) - bounds[ids]), v, (ids == ids[:, None]).tril())

    def banded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(*rotate(q, k), v, _causal(q.shape[2]).triu(-95))

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(*rotate(q, k, mask.cumsum(-1) - 1), v, _causal(tokens) & mask.bool())

    for name, owner, options, peers in (
        ("packed", block, {"cu_seqlens": bounds}, {"a loop": looped, "a dense mask": by_document}),
        ("windowed", windowed, {}, {"a dense mask": banded}),
        ("padded", block, {"attention_mask": mask}, {"a dense mask": padded}),
    ):
        leaves = (x, *owner.parameters())
        theirs = {
            peer: training(partial(ByHand(owner, attend), x), *leaves) for peer, attend in peers.items()
        }
        yield f"{name}, training", training(partial(owner, x, **options), *leaves), theirs

    torch.compiler.reset()
    torch._dynamo.mark_dynamic(x, 1)
    ours, dense = (
        training(partial(torch.compile(module, fullgraph=True), x), x, *windowed.parameters())
        for module in (windowed, ByHand(windowed, banded))
    )
    yield "windowed, training, compiled for any length", ours, {"a dense mask, compiled": dense}


def _scores(tokens: int) -> Iterator[Case]:
    x, ids, rotate = torch.randn(1, tokens, 192), torch.arange(tokens), _rotation(tokens)
    alibi, t5, shaw = tr.ALiBi(6), tr.T5Bias(6, bidirectional=False), tr.ShawRelative(32, 16)
    slopes, zeta = alibi.slopes.to(x)[None, :, None, None], ((torch.arange(16) / 16 + 0.4) / 1.4).repeat(2)
    stock = T5Attention(transformers.T5Config(num_heads=6, is_decoder=True), True, layer_idx=0)
    stock.relative_attention_bias.weight = t5.weight

    def biased(bias: Callable[[Tensor], Tensor]) -> Attend:
        return lambda q, k, v: sdpa(q, k, v, bias(q).masked_fill(~_causal(tokens), -torch.inf))

    def vectors(q: Tensor) -> Tensor:
        rows = torch.embedding(shaw.weight, (ids - ids[:, None]).clamp(-16, 16) + 16)
        return torch.einsum("bhqd,qkd->bhqk", q * 32**-0.5, rows)

    def decayed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scale = zeta ** ((ids[:, None] - tokens // 2) / 512)
        q, k = rotate(q, k)
        return sdpa(q * scale, k / scale, v, is_causal=True)

    def two_score_matrices(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (near_q, near_k), far_q = rotate(q, k), q * far_cos + rotate_half(q) * far_sin
        scores = torch.where(ids[:, None] - ids < 4, near_q @ near_k.mT, far_q @ k.mT) * 32**-0.5
        return scores.masked_fill(~_causal(tokens), -torch.inf).softmax(-1) @ v

    far_cos, far_sin = (row.repeat(1, 2) for row in tr.RotaryEmbedding(32).cos_sin(torch.tensor([4])))
    for encoding, peer, attend in (
        (alibi, "a dense bias", biased(lambda q: slopes * (ids - ids[:, None]))),
        (t5, "transformers' bias", biased(lambda q: stock.compute_bias(tokens, tokens))),
        (shaw, "einsum", biased(vectors)),
        (tr.XPos(32), "scaled q and k", decayed),
        (tr.Rectified(tr.RotaryEmbedding(32), 4), "two score matrices", two_score_matrices),
    ):
        block = tr.Attention(192, 6, encoding=encoding, causal=True)
        yield type(encoding).__name__, partial(block, x), {peer: partial(ByHand(block, attend), x)}


def cross(tokens: int) -> Iterator[Case]:
    block, (x, memory), cache = tr.Attention(192, 6), torch.randn(2, 1, tokens, 192), tr.KVCache()
    stock = nn.MultiheadAttention(192, 6, bias=False, batch_first=True).eval()
    stock.in_proj_weight.copy_(
        torch.cat([side.weight for side in (block.q_proj, block.k_proj, block.v_proj)])
    )
    stock.out_proj.weight.copy_(block.o_proj.weight)
    theirs = {"nn.MultiheadAttention": lambda: stock(x, memory, memory, need_weights=False)[0]}
    yield "cross-attention", partial(block, x, context=memory), theirs

    token, keys = x[:, :1], (block.k_proj, block.v_proj)
    block(token, context=memory, cache=cache)
    k, v = (side(memory).view(1, tokens, 6, 32).transpose(1, 2) for side in keys)
    by_hand = {
        "kept keys": lambda: block.o_proj(sdpa(block.q_proj(token).view(1, 6, 1, 32), k, v).view(1, 1, 192))
    }
    yield "its decode step", partial(block, token, cache=cache), by_hand
    yield (
        "its decode step, given the context again",
        partial(block, token, context=memory, cache=cache),
        by_hand,
    )

    rotary, rotate, allowed = (
        tr.Attention(192, 6, encoding=tr.RotaryEmbedding(32)),
        _rotation(tokens),
        _causal(tokens),
    )
    allowed[:, : tokens // 4] = True
    masked = ByHand(rotary, lambda q, k, v: sdpa(*rotate(q, k), v, allowed))
    yield (
        "prefix mask",
        partial(rotary, x, attention_mask=allowed[None]),
        {"a dense mask": partial(masked, x)},
    )


def _linear(tokens: int) -> Iterator[Case]:
    x, rotate = torch.randn(1, tokens, 192), _rotation(tokens)
    block = tr.LinearAttention(192, 6, encoding=tr.RotaryEmbedding(32), causal=True)

    def running_sums(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = F.elu(q) + 1, F.elu(k) + 1
        turned_q, turned_k = rotate(q, k)
        sums = (turned_k[..., None] * v[..., None, :]).cumsum(2)
        return (turned_q[..., None, :] @ sums)[..., 0, :] / (q * k.cumsum(2)).sum(-1, keepdim=True)

    yield "linear", partial(block, x), {"running sums": partial(ByHand(block, running_sums), x)}


def _latent(tokens: int) -> Iterator[Case]:
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 192}
    config = deepseek.DeepseekV3Config(**sizes, kv_lora_rank=128, attn_implementation="sdpa")
    ours, theirs = tr.LatentAttention.from_config(config), deepseek.DeepseekV3Attention(config, 0)
    ours.load_state_dict(theirs.state_dict())
    x, ids, rotary = (
        torch.randn(1, tokens, 512),
        torch.arange(tokens)[None],
        deepseek.DeepseekV3RotaryEmbedding(config),
    )
    yield "latent", partial(ours, x), {"transformers": lambda: theirs(x, rotary(x, ids), None)[0]}


def _qwen3(tokens: int) -> Iterator[Case]:
    """A small block, so that its products do not hide the rest."""
    ours, theirs, rotary = qwen3_blocks("small", str(torch.get_default_device()), torch.float32)
    x, mask = torch.randn(2, tokens, ours.dim), (torch.arange(tokens) >= torch.tensor([[0], [2]])).long()

    def stock(x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return theirs(x, rotary(x, torch.arange(x.shape[1])[None]), None)[0]
        visible = _causal(x.shape[1]) & mask.bool()[:, None, None]
        return theirs(x, rotary(x, mask.cumsum(-1) - 1), visible)[0]

    def own(x: Tensor, mask: Tensor | None = None) -> Tensor:
        return ours(x, attention_mask=mask)

    yield "Qwen3 block", partial(ours, x), {"transformers": partial(stock, x)}
    cache, their_cache, rows = (
        tr.KVCache(tokens + 1),
        transformers.DynamicCache(),
        rotary(x, torch.tensor([[tokens]])),
    )
    ours(x, cache=cache)
    theirs(x, rotary(x, torch.arange(tokens)[None]), None, their_cache)
    held, new = (their_cache.layers[0].keys, their_cache.layers[0].values), x[:, :1].clone()

    def their_step() -> Tensor:
        their_cache.layers[0].keys, their_cache.layers[0].values = held
        return theirs(new, rows, None, their_cache)[0]

    yield "Qwen3 block, decode", partial(our_step, ours, new, cache), {"transformers": their_step}
    torch.compiler.reset()
    step, stock_step = (
        partial(our_step, torch.compile(ours, fullgraph=True), new, cache),
        torch.compile(their_step),
    )
    yield "Qwen3 block, decode, compiled", step, {"transformers, compiled": stock_step}
    for name, dynamic, inputs in (
        ("one length", False, (x,)),
        ("any length", True, (x,)),
        ("any length, padded", True, (x, mask)),
    ):
        torch.compiler.reset()
        for tensor in inputs if dynamic else ():
            torch._dynamo.mark_dynamic(tensor, 1)
        compiled = [partial(torch.compile(function, fullgraph=True), *inputs) for function in (own, stock)]
        yield f"Qwen3 block, compiled for {name}", compiled[0], {"transformers, compiled": compiled[1]}
    torch.compiler.reset()
    leaf = torch.randn_like(x).requires_grad_()
    ours_trains, theirs_trains = (
        training(partial(torch.compile(function, fullgraph=True), leaf), leaf, *block.parameters())
        for function, block in ((own, ours), (stock, theirs))
    )
    yield "Qwen3 block, compiled, training", ours_trains, {"transformers, compiled": theirs_trains}
