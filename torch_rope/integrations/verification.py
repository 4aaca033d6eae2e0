"""Check a swap by what the stack does, before it is kept."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.integrations import hf_compat, relay
from torch_rope.integrations.editing import Unrecognised, temporarily
from torch_rope.integrations.stacks import TOKENS, Stack, arguments_of
from torch_rope.integrations.survey import Call, Survey, watching
from torch_rope.integrations.tables import input_of, input_shows_position

_HIDING_BIAS = -1e3


def check_no_positions(stack: Stack, found: Survey) -> None:
    """With the old encoding out and no new one in, equal tokens must look alike to every layer."""
    example = found.example
    if input_shows_position(stack, found):
        raise Unrecognised(f"equal tokens still reach {found.first_block} as different vectors")
    if not torch.equal(*[input_of(stack, found.first_block, example, example.main) for _ in range(2)]):
        raise Unrecognised("it shuffles or drops its tokens at random")
    for call in _calls_on_equal_tokens(stack, found, opens_seams=False):
        if _varies(call.q) or _varies(call.k):
            raise Unrecognised(
                f"the queries and keys of {call.name} depend on position in a way that is not known"
            )
        if any(_differs_by_key(each) for each in call.biases):
            raise Unrecognised(f"the scores of {call.name} depend on position in a way that is not known")


def turns_queries(stack: Stack, found: Survey) -> bool:
    """Some models have rotary code that their config switches off."""
    return any(_varies(call.q) for call in _calls_on_equal_tokens(stack, found, opens_seams=True))


def _calls_on_equal_tokens(stack: Stack, found: Survey, opens_seams: bool) -> list[Call]:
    with watching(stack.module, opens_seams) as calls:
        for name in found.attentions:
            stack.module.get_submodule(name).register_forward_pre_hook(_make_tokens_equal, with_kwargs=True)
        found.example.run(stack.module, found.example.constant())
    return [call for call in calls if call.name in found.attentions and call.q is not None]


def _make_tokens_equal(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Sinks and recurrent layers make a token's state depend on how many came before it."""
    x = relay.first_tensor(args, kwargs)
    if x is None or x.ndim != 3 or not x.is_floating_point():
        return None
    return relay.replaced(args, kwargs, x, x[-1, -1].expand_as(x).contiguous())


def _tolerance(x: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(x.dtype).eps)


def _varies(x: Tensor) -> bool:
    return bool((x - x[..., :1, :]).float().norm() > _tolerance(x) * x.float().norm())


def _differs_by_key(scores: Tensor | None) -> bool:
    if scores is None or not scores.is_floating_point():
        return False
    values, highest = scores.float(), scores.float().amax(-1, keepdim=True)
    gaps = (highest - values).where(values - highest > _HIDING_BIAS, 0)
    return bool(gaps.norm() > _tolerance(scores) * highest.abs().clamp(min=1).expand_as(gaps).norm())


def mixes_neighbours(stack: Stack, found: Survey) -> bool:
    """Whether an encoder tells equal tokens apart with no encoding, as a convolution does at the ends."""
    if found.causal or stack.main_input != "input_ids" or not stack.is_pretrained:
        return False
    states = found.example.run(stack.module, found.example.constant())[0]
    return states.ndim == 3 and states.shape[1] == TOKENS and _varies(states) and states.itemsize > 2


def cache_error(stack: Stack, found: Survey) -> float | None:
    """How far decoding from a cache is from a full pass, relatively. None if it has no cache to try."""
    if not (found.causal and stack.is_pretrained and "use_cache" in arguments_of(stack.module)):
        return None
    module, example = stack.module, found.example
    with temporarily(module):
        whole = example.run(module)[0][:, -1].float()
        cache = hf_compat.find_cache(*_values(example.run(module, example.main[:, :-1], use_cache=True)))
        names = [name for name in ("cache", "past_key_values") if name in arguments_of(module)]
        if cache is None or not names:
            return None
        step = example.run(module, example.main[:, -1:], use_cache=True, **{names[0]: cache})[0][:, -1]
    return float((step - whole).norm() / whole.norm())


def _values(output: Any) -> Any:
    return output.values() if isinstance(output, dict) else output
