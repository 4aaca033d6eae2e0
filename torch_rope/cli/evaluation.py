"""`torch-rope perplexity`: a real model's loss against length, under each way of extending it."""

import math
import os
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from torch_rope._core.checks import check_int
from torch_rope.cli import terminal
from torch_rope.cli.files import FilePath, python_reference
from torch_rope.cli.training import check_device
from torch_rope.config.record import KEY, METHODS, read_record
from torch_rope.config.source import Token
from torch_rope.integrations import extend_context, load_pretrained
from torch_rope.integrations.hf_compat import import_transformers
from torch_rope.integrations.perplexity import final_token_loss

_DEFAULT_MULTIPLES = (1, 2, 4)
_MOST_CHARACTERS_PER_TOKEN = 32


def perplexity(
    model: FilePath,
    text: str | None = None,
    *,
    lengths: Sequence[int] | None = None,
    methods: Sequence[str] = METHODS,
    scored: int = 512,
    passages: int = 1,
    trained_length: int | None = None,
    device: str = "cpu",
    progress: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    token: Token = None,
) -> dict[str, Any]:
    """Measure a real model's loss against length, under each way of extending its context.

    Each method extends the model to the longest length, and every length is scored on the same tokens.

    Args:
        model: A folder or Hub id with a rotary causal language model and its tokenizer.
        text: What to read. The default is Python's language reference.
        lengths: How many tokens the model reads. The default is 1, 2 and 4 times its trained length.
        methods: Methods of `extend_context`.
        scored: How many tokens at the end of each passage are scored.
        passages: How many consecutive passages are averaged.
        trained_length: The true trained length, for a config that claims another.
        device: Where to run, such as "cuda".
        progress: Whether to show a progress bar in a terminal.
        revision: A branch, tag or commit of the Hub repository.
        subfolder: Where the model lies in the repository or folder.
        token: A Hub access token.

    Returns:
        A dict. Its "loss", in nats per token, and its "perplexity" have one value for each method and
        each of "lengths". A method that does not fit gets None, and a reason in "refused".

    Examples:
        >>> perplexity("EleutherAI/pythia-70m", lengths=[2048], methods=["yarn"])["lengths"]  # doctest: +SKIP
        [2048]
    """
    if unknown := [method for method in methods if method not in METHODS]:
        raise ValueError(f"{unknown[0]!r} is not a method; choose from {', '.join(METHODS)}")
    check_int("passages", passages)
    lengths = sorted({check_int("a length", length, minimum=2) for length in lengths or ()})
    loaded, tokenizer = _load(
        model, check_device(device), revision=revision, subfolder=subfolder or "", token=token
    )
    # Extending to one token changes nothing, and refuses a model that is not rotary. A saved extension shows
    # that it is rotary already, and stays: the row "none" is the model as it was saved.
    if "context" not in read_record(getattr(loaded.config, KEY, None)):
        extend_context(loaded, 1, trained_length=trained_length)
    trained = trained_length or loaded.config.get_text_config().max_position_embeddings
    lengths = lengths or [trained * multiple for multiple in _DEFAULT_MULTIPLES]
    check_int("scored", scored, maximum=lengths[0] - 1)
    windows = _windows(tokenizer, python_reference() if text is None else text, lengths, passages)

    loss: dict[str, list[Any]] = {}
    refused = {}
    for method in terminal.progress(["none", *dict.fromkeys(methods)], "methods" if progress else None):
        try:
            if method != "none":
                extend_context(loaded, lengths[-1], method=method, trained_length=trained_length)
        except ValueError as error:
            loss[method], refused[method] = [None] * len(lengths), str(error)
        else:
            loss[method] = [_mean_loss(loaded, rows, scored) for rows in windows]
    return {
        "trained_length": trained,
        "lengths": lengths,
        "loss": loss,
        "perplexity": {name: [value and math.exp(value) for value in row] for name, row in loss.items()},
        "scored_tokens": scored * passages,
        "refused": refused,
    }


def _load(source: FilePath, device: torch.device, **hub_options: Any) -> tuple[Any, Any]:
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


def _windows(tokenizer: Any, text: str, lengths: list[int], passages: int) -> list[Tensor]:
    """For each length, (passages, length) tokens: the ends of the first passages of the text."""
    needed = lengths[-1] * passages
    tokens = tokenizer(text[: needed * _MOST_CHARACTERS_PER_TOKEN], verbose=False)["input_ids"]
    if len(tokens) < needed:
        raise ValueError(
            f"the text gives {len(tokens):,} tokens, and length {lengths[-1]:,} with passages={passages} "
            f"needs {needed:,}; give a longer text or shorter lengths"
        )
    rows = torch.tensor(tokens[:needed]).view(passages, -1)
    windows = [rows[:, -length:].clone() for length in lengths]
    if tokens[0] == tokenizer.bos_token_id:  # such models do badly without it, at any length
        for window in windows:
            window[:, 0] = tokens[0]
    return windows


def _mean_loss(model: Any, rows: Tensor, scored: int) -> float:
    loss = fmean(final_token_loss(model, row, len(row), scored=scored) for row in rows)
    if not math.isfinite(loss):
        raise ValueError(
            f"the loss at length {rows.shape[1]:,} is {loss}; the model overflows in {model.dtype}"
        )
    return loss
