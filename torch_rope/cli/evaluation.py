"""`torch-rope perplexity`: a real model's loss against length, under each way of extending it."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from torch_rope._core.checks import check_int
from torch_rope.cli import terminal
from torch_rope.cli.files import FilePath
from torch_rope.cli.models import DEFAULT_MULTIPLES, check_plan, load_model, read_passages
from torch_rope.cli.training import check_device
from torch_rope.config.record import KEY, METHODS, read_record
from torch_rope.config.source import Token
from torch_rope.integrations import extend_context
from torch_rope.integrations.perplexity import final_token_loss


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
    lengths = check_plan(methods, lengths, passages)
    loaded, tokenizer = load_model(
        model, check_device(device), revision=revision, subfolder=subfolder or "", token=token
    )
    # Extending to one token changes nothing, and refuses a model that is not rotary. A saved extension shows
    # that it is rotary already, and stays: the row "none" is the model as it was saved.
    if "context" not in read_record(getattr(loaded.config, KEY, None)):
        extend_context(loaded, 1, trained_length=trained_length)
    trained = trained_length or loaded.config.get_text_config().max_position_embeddings
    lengths = lengths or [trained * multiple for multiple in DEFAULT_MULTIPLES]
    check_int("scored", scored, maximum=lengths[0] - 1)
    windows = _windows(tokenizer, read_passages(tokenizer, text, lengths[-1], passages), lengths)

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


def _windows(tokenizer: Any, rows: Tensor, lengths: list[int]) -> list[Tensor]:
    """For each length, (passages, length) tokens: the ends of the passages."""
    windows = [rows[:, -length:].clone() for length in lengths]
    if int(rows[0, 0]) == tokenizer.bos_token_id:  # such models do badly without it, at any length
        for window in windows:
            window[:, 0] = rows[0, 0]
    return windows


def _mean_loss(model: Any, rows: Tensor, scored: int) -> float:
    loss = fmean(final_token_loss(model, row, len(row), scored=scored) for row in rows)
    if not math.isfinite(loss):
        raise ValueError(
            f"the loss at length {rows.shape[1]:,} is {loss}; the model overflows in {model.dtype}"
        )
    return loss
