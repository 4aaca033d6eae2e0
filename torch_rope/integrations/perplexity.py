"""Measure what a longer context is worth: the loss on the same final tokens, whatever came before."""

from typing import Any

import torch
from torch import Tensor

from torch_rope._core.checks import check_int, summarize
from torch_rope.integrations.editing import evaluating


def final_token_loss(model: Any, tokens: Tensor, context: int, *, scored: int = 512) -> float:
    """The mean loss, in nats, on the last `scored` of `tokens`, when the model reads the last `context`.

    `model` is a transformers causal LM, and `tokens` is (seq,). The perplexity is exp of this.
    """
    if not isinstance(tokens, Tensor) or tokens.ndim != 1 or tokens.is_floating_point():
        raise ValueError(f"tokens is {summarize(tokens)}; expected one text as (seq,) token ids")
    if check_int("context", context, minimum=2) > len(tokens):
        raise ValueError(
            f"context={context} is more than the text's {len(tokens)} tokens; pass a longer text"
        )
    check_int("scored", scored, maximum=context - 1)
    window = tokens[None, -context:].to(model.device)
    # Logits for every token of a long context would take more memory than the model.
    with evaluating(model):
        logits = model(window, use_cache=False, logits_to_keep=scored + 1).logits[0, -scored - 1 : -1]
    return torch.nn.functional.cross_entropy(logits.float(), window[0, -scored:].to(logits.device)).item()
