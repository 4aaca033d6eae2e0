"""What the commands that measure a real model share: loading it, and cutting their text into passages."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.checks import check_int
from torch_rope.cli.files import FilePath, python_reference
from torch_rope.config.record import METHODS
from torch_rope.integrations import load_pretrained
from torch_rope.integrations.hf_compat import import_transformers

DEFAULT_MULTIPLES = (1, 2, 4)
_MOST_CHARACTERS_PER_TOKEN = 32


def check_plan(methods: Sequence[str], lengths: Sequence[int] | None, passages: int) -> list[int]:
    """Refuse bad options before a model is loaded. Returns the lengths in order."""
    if unknown := [method for method in methods if method not in METHODS]:
        raise ValueError(f"{unknown[0]!r} is not a method; choose from {', '.join(METHODS)}")
    check_int("passages", passages)
    return sorted({check_int("a length", length, minimum=2) for length in lengths or ()})


def load_model(source: FilePath, device: torch.device, **hub_options: Any) -> tuple[Any, Any]:
    transformers, name = import_transformers(), os.path.expanduser(source)
    dtype = torch.float32 if device.type == "cpu" else "auto"
    try:
        model, loading = load_pretrained(
            name,
            model_class=transformers.AutoModelForCausalLM,
            dtype=dtype,
            output_loading_info=True,
            **hub_options,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub_options)
    except Exception as error:  # the Hub's client and the weight readers share no other base class
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"cannot load {name!r} as a causal language model and its tokenizer: {reason}"
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"{name!r} lacks weights that a language model needs, such as {missing[0]}")
    return model.to(device), tokenizer


def read_passages(tokenizer: Any, text: str | None, length: int, passages: int) -> Tensor:
    """The start of the text as (passages, length) tokens."""
    text, needed = python_reference() if text is None else text, length * passages
    tokens = tokenizer(text[: needed * _MOST_CHARACTERS_PER_TOKEN], verbose=False)["input_ids"]
    if len(tokens) < needed:
        raise ValueError(
            f"the text gives {len(tokens):,} tokens, and length {length:,} with passages={passages} "
            f"needs {needed:,}; give a longer text or shorter lengths"
        )
    return torch.tensor(tokens[:needed]).view(passages, -1)
