"""`swap` for text models with a learned table: GPT-2, BERT and RoBERTa."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_rope._core.checks import check_int
from torch_rope._core.precision import compute_dtype
from torch_rope.config.record import encoding_to_dict
from torch_rope.encodings import LearnedEmbedding, RotaryEmbedding, SinusoidalEmbedding
from torch_rope.integrations import stored
from torch_rope.integrations.choice import Choice, kind_of
from torch_rope.integrations.editing import override, restore
from torch_rope.integrations.hf_compat import lift_length_limits, send_positions
from torch_rope.integrations.projections import set_rotation
from torch_rope.integrations.report import Report


class Paths(NamedTuple):
    """Where things are, from the base model down."""

    table: str
    layers: str
    attention: str
    projections: tuple[str, ...]
    counts_from_padding: bool = False  # the first token has position pad_token_id + 1


_BERT = Paths("embeddings.position_embeddings", "encoder.layer", "attention.self", ("query", "key"))
_ROBERTA = _BERT._replace(counts_from_padding=True)
FAMILIES = {
    "gpt2": Paths("wpe", "h", "attn", ("c_attn",)),
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
}


class ComputedTable(nn.Module):
    """Stands where the learned table stood: sinusoidal rows, or zero under a rotary encoding.

    `weight` is empty. Saved under the old table's key, it makes stock loading fail on its shape.
    """

    weight: Tensor

    def __init__(
        self, encoding: RotaryEmbedding | SinusoidalEmbedding, old_weight: Tensor, first: int
    ) -> None:
        super().__init__()
        self.encoding, self.first = encoding, first
        self.register_buffer("weight", old_weight.new_empty(0, old_weight.shape[1]))

    def forward(self, position_ids: Tensor) -> Tensor:
        if isinstance(self.encoding, RotaryEmbedding):
            return self.weight.new_zeros(())
        return self.encoding.rows(position_ids - self.first, dtype=compute_dtype(self.weight.dtype)).to(
            self.weight
        )


class AnyLength:
    """Goes ahead of BERT's embeddings, whose default ids come from buffers as long as the old table."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        tokens: Any = inputs_embeds if input_ids is None else input_ids
        if token_type_ids is None:
            token_type_ids = torch.zeros(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        if position_ids is None and not hasattr(self, "padding_idx"):  # RoBERTa counts its own
            # The one argument that is left is the length of the cache, under whichever name.
            cached = (*args, *kwargs.values(), 0)[0]
            position_ids = torch.arange(tokens.shape[1], device=tokens.device)[None] + cached
        return super().forward(input_ids, token_type_ids, position_ids, inputs_embeds, *args, **kwargs)  # type: ignore[misc]


def swap_text(model: Any, choice: Choice, report: Report) -> None:
    base, config = model.base_model, model.config
    family = FAMILIES[config.model_type]
    old = base.get_submodule(family.table)
    if type(old) not in (nn.Embedding, ComputedTable) or (old.weight.is_meta and hasattr(old, "_hf_hook")):
        raise ValueError(f"{family.table} is offloaded, or wrapped in an adapter; swap before doing either")
    if getattr(base, "position_embedding_type", "absolute") != "absolute":
        raise ValueError(
            f"the model has position_embedding_type={base.position_embedding_type!r}, and swap replaces only "
            "the table of an 'absolute' one"
        )
    dim, head_dim = config.hidden_size, config.hidden_size // config.num_attention_heads
    choice.check_fits(dim, head_dim)
    first = config.pad_token_id + 1 if family.counts_from_padding else 0
    previous = getattr(old, "encoding", None)
    same_length = choice.length in (None, config.max_position_embeddings - first)
    if choice.encoding is None and choice.kind == (kind_of(previous) or "learned") and same_length:
        return

    table: nn.Module
    if choice.kind == "learned":
        encoding = None
        weight = _learned_rows(old, choice, first, config, report)
        table = nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=first - 1 if first else None)
        table.requires_grad_(previous is not None or old.weight.requires_grad)
        config.max_position_embeddings = len(weight)
    else:
        encoding = choice.computed(dim, head_dim)
        table = ComputedTable(encoding.to(old.weight.device), old.weight, first)
        report.needs_fine_tuning = previous is None or encoding_to_dict(previous) != encoding_to_dict(
            encoding
        )
        report.changed[family.table] = f"replaced by {encoding}"
    base.set_submodule(family.table, table.train(old.training))
    if hasattr(base, "embeddings"):
        _fit_embeddings(base.embeddings, config.max_position_embeddings, bounded=encoding is None)
    rope = encoding if isinstance(encoding, RotaryEmbedding) else None
    for index, layer in enumerate(base.get_submodule(family.layers)):
        set_rotation(layer.get_submodule(family.attention), rope, family.projections)
        if rope is not None:
            report.changed[f"{family.layers}.{index}.{family.attention}"] = "rotates queries and keys"
    restore(base)
    send_positions(base, wanted=rope is not None)
    lift_length_limits(base, bounded=encoding is None)
    stored.write(config, {"encoding": encoding_to_dict(encoding)} if encoding else {})


def _learned_rows(old: Any, choice: Choice, first: int, config: Any, report: Report) -> Tensor:
    """The new table, with the `first` rows that no real token uses."""
    name = FAMILIES[config.model_type].table
    dim, present = config.hidden_size, config.max_position_embeddings - first
    length = present if choice.length is None else check_int("length", choice.length)
    report.needs_fine_tuning = True
    if choice.encoding is not None:
        if not isinstance(choice.encoding, LearnedEmbedding):
            raise TypeError(
                f"encoding={choice.encoding!r} is for images; a text model takes a LearnedEmbedding"
            )
        weight, offset = (
            choice.encoding.weight.detach().to(old.weight, copy=True),
            choice.encoding.index_offset,
        )
        rows = weight if offset == first else nn.functional.pad(weight[offset:], (0, 0, first, 0))
        report.changed[name] = f"the {len(rows) - first:,} rows of the given table"
        report.needs_fine_tuning = not torch.equal(rows, old.weight)
        report.notes.append("to keep the model's own rows at another length, pass 'learned' and length=")
    elif isinstance(old, nn.Embedding):
        with torch.device("meta"):
            table = LearnedEmbedding(present, dim, index_offset=first)
        # Called, so that a hook or pruning counts.
        table.weight = nn.Parameter(old(torch.arange(first + present, device=old.weight.device)).detach())
        rows = table.resize(length, method=choice.resize).weight.detach()
        report.changed[name] = f"resized from {present:,} to {length:,} rows ({choice.resize})"
        if choice.resize == "extend":
            report.needs_fine_tuning = length > present
            report.notes.append(
                f"input of up to {min(length, present):,} tokens gives the same output as before"
            )
    elif isinstance(old.encoding, SinusoidalEmbedding):
        rows = old(torch.arange(first + length, device=old.weight.device))
        report.changed[name] = f"a table of {length:,} rows that starts from the sinusoidal ones"
        report.needs_fine_tuning = False
    else:
        rows = old.weight.new_empty(first + length, dim).normal_(std=config.initializer_range)
        report.changed[name] = f"a random table of {length:,} rows"
    return rows


def _fit_embeddings(embeddings: Any, rows: int, bounded: bool) -> None:
    if not bounded:
        override(embeddings, AnyLength)
        return
    restore(embeddings)
    embeddings.position_ids = torch.arange(rows, device=embeddings.position_ids.device)[None]
    embeddings.register_buffer("token_type_ids", torch.zeros_like(embeddings.position_ids), persistent=False)
