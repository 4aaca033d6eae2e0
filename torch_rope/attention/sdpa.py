"""Calls to scaled_dot_product_attention, shaped so that they reach its fused kernels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_rope._core.angles import compute_dtype
from torch_rope._core.compat import are_plain, is_eager
from torch_rope._core.tables import constant
from torch_rope.rotation import attend_one

_HIDDEN = -1e30  # finite, so that a query with no key in one part gets no weight there, rather than NaN


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, causal: bool = False
) -> Tensor:
    """With grouped heads, and values narrower than the keys."""
    if q.shape[2] == 1 and not (causal or dropout) and (results := attend_one(q, k, v, mask, scale, False)):
        return results[0]
    if v.shape[-1] < q.shape[-1] and q.is_cpu:
        widened = F.pad(v, (0, q.shape[-1] - v.shape[-1]))
        return sdpa(q, k, widened, mask, scale, dropout, causal)[..., : v.shape[-1]]
    if mask is not None and mask.is_floating_point() and not (q.is_cpu and is_eager()):
        mask = mask.to(q.dtype)
    heads, groups = q.shape[1], k.shape[1]
    grouped = heads != groups
    if grouped and q.shape[2] == 1 and not causal:
        q, mask = _fold(q, mask, groups)
        return _unfold(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale), heads)
    if grouped and not q.is_cpu and (mask is not None or q.itemsize > 2):  # only flash attention takes groups
        k, v, grouped = (
            k.repeat_interleave(heads // groups, 1),
            v.repeat_interleave(heads // groups, 1),
            False,
        )
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=bool(grouped)
    )


def sdpa_part(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the logarithm of its softmax's denominator, for `merge_parts`."""
    wide, heads, groups = compute_dtype(q.dtype), q.shape[1], k.shape[1]
    mask = None if visible is None else torch.where(visible, q.new_zeros((), dtype=wide), _HIDDEN)
    if q.shape[2] == 1 and not dropout and (results := attend_one(q, k, v, mask, scale, True)):
        return results
    if heads != groups and q.shape[2] == 1:
        q, mask = _fold(q, mask, groups)
    recorded = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if (
        q.is_cpu
        and is_eager()
        and are_plain((q, k, v))
        and not recorded
        and not dropout
        and v.shape[-1] == q.shape[-1]
    ):
        # The public function hides the denominator, and this one has no gradient for it.
        out, log_total = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, attn_mask=mask, scale=scale
        )
    else:
        scores = scores_of(q, k, scale)
        scores = scores if mask is None else scores + mask
        out, log_total = weighted_values(scores, v, dropout), scores.logsumexp(-1)
    log_total = log_total.unsqueeze(-1)
    return (out, log_total) if q.shape[1] == heads else (_unfold(out, heads), _unfold(log_total, heads))


def hide(scores: Tensor, visible: Tensor | None) -> Tensor:
    if visible is None:
        return scores
    return scores.where(visible, constant(_minus_infinity, scores.dtype, scores.device))


def _minus_infinity(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), -torch.inf, dtype=dtype, device=device)


def scores_of(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """(batch, heads, queries, keys), in at least float32."""
    wide = compute_dtype(q.dtype)
    q, k = (q, k) if q.dtype is wide else (q.to(wide), k.to(wide))
    scores = _by_group(q * scale, k.mT)
    return scores if scores.dtype is wide else scores.to(wide)  # autocast narrows a product


def weighted_values(scores: Tensor, v: Tensor, dropout: float) -> Tensor:
    weights = F.dropout(scores.softmax(-1), dropout) if dropout else scores.softmax(-1)
    return _by_group(weights if weights.dtype is v.dtype else weights.to(v.dtype), v)


def _by_group(x: Tensor, shared: Tensor) -> Tensor:
    """x @ shared, where neighbouring heads of `x` share one head."""
    if x.shape[1] == shared.shape[1]:
        return x @ shared
    return (x.unflatten(1, (shared.shape[1], -1)) @ shared[:, :, None]).flatten(1, 2)


def merge_parts(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """What one softmax over all the parts' keys would give."""
    (merged, log_total), *rest = parts
    dtype = merged.dtype
    for index, (out, log_part) in enumerate(rest, 1):
        share = (log_part - log_total).sigmoid()
        merged = merged.lerp(out, share) if dtype is share.dtype else merged.float().lerp(out.float(), share)
        if index < len(rest):
            log_total = log_total.logaddexp(log_part)
    return merged if merged.dtype is dtype else merged.to(dtype)


def _fold(q: Tensor, mask: Tensor | None, groups: int) -> tuple[Tensor, Tensor | None]:
    """When decoding, a group's queries pose as one short sequence, so that its keys are read once."""
    if mask is not None and mask.shape[1] > 1:
        mask = mask.squeeze(2).unflatten(1, (groups, -1))
    return q.squeeze(2).unflatten(1, (groups, -1)), mask


def _unfold(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.shape[0], heads, 1, x.shape[3])
