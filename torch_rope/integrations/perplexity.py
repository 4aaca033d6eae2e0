"""Measure what a longer context is worth: the loss on the same final tokens, whatever came before."""

import inspect
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.checks import check_int, summarize
from torch_rope.integrations.editing import evaluating


def final_token_loss(model: Any, tokens: Tensor, context: int, *, scored: int = 512) -> float:
    """Measure the loss on the end of a text. The same tokens are scored at any context, so losses compare.

    Args:
        model: A causal language model of transformers.
        tokens: One text as token ids, (seq,).
        context: How many of the last tokens the model reads.
        scored: How many of the last tokens are scored. It must be less than `context`.

    Returns:
        The mean loss in nats. The perplexity is exp of this.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> sizes = dict(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
        >>> round(final_token_loss(model, torch.arange(64) % 9, context=32, scored=16))  # chance is ln 9
        2
    """
    if not isinstance(tokens, Tensor) or tokens.ndim != 1 or tokens.is_floating_point():
        raise ValueError(f"tokens is {summarize(tokens)}; expected one text as (seq,) token ids")
    if check_int("context", context, minimum=2) > len(tokens):
        raise ValueError(
            f"context={context} is more than the text's {len(tokens)} tokens; pass a longer text"
        )
    check_int("scored", scored, maximum=context - 1)
    logits = last_logits(model, tokens[-context:], scored)
    return torch.nn.functional.cross_entropy(logits, tokens[-scored:].to(logits.device)).item()


def last_logits(model: Any, tokens: Tensor, count: int) -> Tensor:
    """The float32 logits that predict the last `count` of one text's tokens, (count, vocabulary)."""
    # Logits for every token of a long context would take more memory than the model. Adapters wrap the model.
    heads = (module for module in model.modules() if hasattr(module, "generate"))
    can_skip = any("logits_to_keep" in inspect.signature(head.forward).parameters for head in heads)
    options = {"logits_to_keep": count + 1} if can_skip else {}
    with evaluating(model):
        logits: Tensor = model(tokens[None].to(model.device), use_cache=False, **options).logits
    return logits[0, -count - 1 : -1].float()
