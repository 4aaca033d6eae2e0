"""Cross-attention: queries from one sequence, and keys and values from another, its context."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from torch_rope._core.checks import summarize
from torch_rope._core.compat import assert_on_device, is_eager, is_readable, write_count
from torch_rope._core.inputs import check_mask
from torch_rope.attention.cache import KVCache
from torch_rope.attention.tokens import Tokens
from torch_rope.encodings import PositionEncoding

_ANOTHER_CONTEXT = "this cache holds another context or context_mask; reset it, or use a new KVCache"


def check_cross(
    encoding: PositionEncoding, causal: bool, window: int | None, cu_seqlens: Tensor | None
) -> None:
    if type(encoding) is not PositionEncoding and not encoding.acts_on_input:
        raise ValueError(
            f"context was given, but {type(encoding).__name__} encodes the distance from a query to a key, and two "
            "sequences have none between them; build the cross-attention block with encoding=None"
        )
    if causal or window is not None or cu_seqlens is not None:
        raise ValueError(
            "context was given, but causal=True, sliding_window and cu_seqlens order the tokens of one sequence; "
            "leave them out, and pass a mask for each query if some must not see all of the context"
        )


def keys_and_values(
    project: Callable[[Tensor], list[Tensor]],
    context: Tensor | None,
    context_mask: Tensor | None,
    dim: int,
    tokens: Tokens,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The projected context and its mask, from the cache if that has them."""
    cache: KVCache | None = tokens.cache
    batch, seq, _ = tokens.x.shape
    state = [] if cache is None else cache.held()
    if state and state[0].shape[0] != batch:
        raise ValueError(f"the cache holds {state[0].shape[0]} rows and x has {batch}; use a new KVCache")
    if context is not None and not (
        cache is not None and state and _is_unchanged(cache, context, context_mask)
    ):
        given = context, context_mask
        context, mask = _checked(context, context_mask, batch, dim)
        if state:
            _check_same(state, context, mask, context_mask is not None)
        else:
            # Like keys, the context and its mask are (batch, 1, keys, width), so the cache can select their rows.
            state = [*project(context), context[:, None].detach().clone() if cache else context]
            state += [] if mask is None else [mask[:, None, :, None]]
        if cache is not None and is_eager():
            cache.checked = [
                (weakref.ref(x), write_count(x)) for x in given if x is not None and not x.is_inference()
            ]
    if cache is not None:
        cache.replace("context", state, seq, tokens.key_padding_mask)
    return state[0], state[1], state[3][:, 0, :, 0] if len(state) > 3 else None


def _is_unchanged(cache: KVCache, *given: Tensor | None) -> bool:
    """Whether these are the very tensors that were checked last, so that a step need not read them again."""
    return is_eager() and all(
        x is None or any(known() is x and count == write_count(x) for known, count in cache.checked)
        for x in given
    )


def _checked(
    context: Tensor, context_mask: Tensor | None, batch: int, dim: int
) -> tuple[Tensor, Tensor | None]:
    """With zeros at padding, since a masked NaN would still reach the output."""
    if (
        not isinstance(context, Tensor)
        or context.is_nested
        or context.ndim != 3
        or context.shape[::2] != (batch, dim)
    ):
        raise ValueError(
            f"context is {summarize(context)}; expected (batch, keys, dim) = ({batch}, keys, {dim})"
        )
    if context_mask is None:
        return context, None
    hides_some = check_mask(context_mask, "context_mask")
    if context_mask.shape != context.shape[:2]:
        raise ValueError(
            f"context_mask has shape {tuple(context_mask.shape)}; expected (batch, keys) = {tuple(context.shape[:2])}"
        )
    mask = context_mask.to(context.device, torch.bool, copy=True)
    return (torch.where(mask[..., None], context, 0.0), mask) if hides_some else (context, None)


def _check_same(state: list[Tensor], context: Tensor, mask: Tensor | None, mask_given: bool) -> None:
    held, held_mask = state[2][:, 0], state[3][:, 0, :, 0] if len(state) > 3 else None
    if held.shape != context.shape:
        raise ValueError(_ANOTHER_CONTEXT)
    same = (held == context).all(-1)
    if held_mask is not None:
        same = same | ~held_mask
    if mask_given:
        same = same & (_or_all(mask, same) == _or_all(held_mask, same))
    if not is_readable(same):
        assert_on_device(same.all(), _ANOTHER_CONTEXT)
    elif not same.all():
        raise ValueError(_ANOTHER_CONTEXT)


def _or_all(mask: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones_like(like) if mask is None else mask
