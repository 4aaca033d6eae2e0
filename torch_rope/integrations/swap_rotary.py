"""`swap` for a transformers model that already rotates: other frequencies, width or pairing."""

import copy
import dataclasses
from typing import Any

from torch_rope import scaling
from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations import stored
from torch_rope.integrations.choice import Choice
from torch_rope.integrations.editing import Unrecognised, override, stock_class
from torch_rope.integrations.patching import (
    install_kernels,
    install_tables,
    probing_mode,
    rotary_modules,
    rotations_of,
    set_tables,
    tables_of,
)
from torch_rope.integrations.probing import StockTables
from torch_rope.integrations.report import Report
from torch_rope.integrations.rotary_tables import EVERY_LAYER, ExactTables

_SCALING_KEYS = {
    *("type", "factor", "original_max_position_embeddings", "attention_factor", "alpha", "truncate"),
    *("beta_fast", "beta_slow", "mscale", "low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
}


class RotaryModel:
    """A patched language model whose layers all rotate alike, and the ways to change that rotation."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.record = stored.read(model.config)
        stored.reveal_theta(model.config)
        # Every change starts from the model as it was before extend_context.
        self.earlier_context = self.record.pop("context", None)
        if self.earlier_context:
            self.config.max_position_embeddings = self.earlier_context["max_position_embeddings"]
        report = Report("")
        install_tables(model, report)
        install_kernels(model, report)
        if report.left:
            raise self._refusal("{} was not recognised: {}".format(*next(iter(report.left.items()))))
        # A vision tower's rotation stays as it is.
        found = rotary_modules(model).values()
        vision = {id(config) for module, config in found if _is_for_images(module)}
        self.modules = [module for module, config in found if id(config) not in vision]
        if not self.modules:
            raise self._refusal("it has no rotary module")
        if not getattr(self.config, "rope_parameters", None):
            raise self._refusal("its config has no rope_parameters in which to save other settings")
        for module in self.modules:
            if list(tables_of(module)) != [EVERY_LAYER] or getattr(module, "config", None) is not self.config:
                raise self._refusal("its layers have rotary settings of their own")
        self.tables = tables_of(self.modules[0])[EVERY_LAYER]
        self.attentions = {
            name: (module, rotations)
            for name, module in model.named_modules()
            if (rotations := rotations_of(module)) and id(getattr(module, "config", None)) not in vision
        }
        if not self.attentions:
            raise self._refusal("no layer calls a rotary function")
        self.rotations = [each for _, found in self.attentions.values() for each in found.values()]
        self._pairs_neighbours = self.rotations[0].pairs_neighbours
        for attention, _ in self.attentions.values():
            vars(attention).pop("rectified", None)
        self._stock = StockTables(stock_class(self.modules[0]), self.config).exact()

    @property
    def head_dim(self) -> int:
        named = getattr(self.config, "qk_rope_head_dim", None) or getattr(self.config, "head_dim", None)
        return int(named or self.config.hidden_size // self.config.num_attention_heads)

    def encoding(self) -> RotaryEmbedding:
        """What the model rotates with now."""
        if "encoding" in self.record:
            return self.tables.encoding
        geometry: dict[str, Any] = {"head_dim": self.head_dim, "interleaved": self._pairs_neighbours}
        return RotaryEmbedding(**stored.settings_of(self.tables.encoding) | geometry)

    def set_encoding(self, encoding: RotaryEmbedding) -> None:
        """It goes into the model's own config if that can express it, and otherwise into the record."""
        self.tables = ExactTables(encoding, self.tables.form)
        paired_alike = encoding.interleaved == self._pairs_neighbours
        width, stock_width = encoding.rotary_dim, self._stock.encoding.rotary_dim
        fits = width == stock_width or all(each.partial for each in self.rotations)
        native = paired_alike and fits and self._write_native(encoding)
        for module in self.modules:
            set_tables(module, {EVERY_LAYER: self.tables})
        self.record = {}
        if native:
            return
        self.record["encoding"] = stored.to_plain(encoding)
        if not paired_alike or width != stock_width:
            for attention, rotations in self.attentions.values():
                rotations.update({key: each.paired(encoding) for key, each in rotations.items()})
                override(attention, bindings=rotations)

    def save_record(self) -> None:
        self.record.pop("rope_theta", None)
        if stored.needs_our_loader(self.record):
            self.record["rope_theta"] = self.config.rope_parameters["rope_theta"]
        stored.write(self.model.config, self.record)
        stored.hide_theta(self.model.config)

    def _write_native(self, encoding: RotaryEmbedding) -> bool:
        """Put the encoding in the config, if a stock module loaded from that config computes it."""
        changes = _native_settings(encoding, self.config, self._stock.encoding.rotary_dim)
        if changes is None:
            return False
        candidate, module_class = copy.deepcopy(self.config), stock_class(self.modules[0])
        candidate.update(changes)
        try:
            candidate.validate()
            reloaded = type(candidate).from_dict(candidate.to_dict())
        except Exception:  # each config class rejects settings with an error of its own
            return False
        try:
            if not StockTables(module_class, reloaded).agrees_with(self.tables):
                return False
        except Unrecognised:
            return False
        self.config.update(changes)
        for module in self.modules:  # so that unpatch leaves stock code with the new settings
            fresh = module_class(self.config)
            for name, buffer in fresh.named_buffers():
                setattr(module, name, buffer.to(getattr(module, name).device))
            vars(module).pop("long_inv_freq", None)
            vars(module).update({k: v for k, v in vars(fresh).items() if k[0] != "_" and k != "training"})
        self._stock = self.tables
        return True

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"the rotation of this {type(self.model).__name__} cannot be changed: {reason}")


def swap_rotary(model: Any, choice: Choice, report: Report) -> None:
    with probing_mode():
        rotary = RotaryModel(model)
        choice.check_fits(0, rotary.head_dim, rotary.tables.encoding.num_axes)
        if choice.encoding.rotary_start:
            raise ValueError(f"encoding has rotary_start={choice.encoding.rotary_start}; this model needs 0")
        if rotary.config.rope_parameters.get("mscale_all_dim"):
            raise ValueError(
                "the model's mscale_all_dim may also scale its softmax, which swap cannot follow"
            )
        ways = {(each.pairs_neighbours, each.backwards) for each in rotary.rotations}
        if ways not in ({(False, False)}, {(True, False)}):
            raise ValueError("the model pairs channels in two ways or turns them backwards; no encoding does")
        before = rotary.encoding()
        rotary.set_encoding(choice.encoding.to(next(rotary.modules[0].buffers()).device))
        rotary.save_record()
    report.changed["rotary settings"] = f"from {before} to {choice.encoding}"
    report.needs_fine_tuning = stored.to_plain(before) != stored.to_plain(choice.encoding)
    if before.interleaved != choice.encoding.interleaved:
        report.notes.append("the pairing changed; convert_pairing reorders q and k weights to match")


def _is_for_images(module: Any) -> bool:
    return any(tables.form.axes_last for tables in tables_of(module).values())


def _native_settings(encoding: RotaryEmbedding, config: Any, stock_width: int) -> dict[str, Any] | None:
    """The config values that should give this encoding in transformers; None if there are none."""
    if encoding.learned_frequencies is not None or encoding.frequencies().ndim > 1:
        return None
    rope = {key: value for key, value in config.rope_parameters.items() if key not in _SCALING_KEYS}
    rope |= {"rope_type": "default", "rope_theta": encoding.theta}
    changes: dict[str, Any] = {"rope_parameters": rope}
    if encoding.rotary_dim != stock_width or config.rope_parameters["rope_type"] == "proportional":
        rope["partial_rotary_factor"] = encoding.rotary_dim / encoding.head_dim
    rule: Any = encoding.scaling
    values = (
        {key: value for key, value in dataclasses.asdict(rule).items() if value is not None} if rule else {}
    )
    if "original_length" in values:
        values["original_max_position_embeddings"] = values.pop("original_length")
    match rule:
        case scaling.Linear():
            rope |= {"rope_type": "linear", **values}
        case scaling.NTK():
            rope["rope_theta"] *= rule.factor ** (encoding.rotary_dim / max(encoding.rotary_dim - 2, 1))
        case scaling.DynamicNTK():
            rope |= {"rope_type": "dynamic", "factor": rule.factor}
            changes["max_position_embeddings"] = rule.original_length
        case scaling.YaRN():
            # mscale_all_dim would scale the softmax in some families, so the factor is given outright.
            if values.pop("mscale", None) and values.get("mscale_all_dim"):
                values["attention_factor"] = encoding.attention_factor
            rope |= {key: value for key, value in values.items() if key in _SCALING_KEYS} | {
                "rope_type": "yarn"
            }
        case scaling.Llama3():
            rope |= {"rope_type": "llama3", **values}
        case scaling.LongRoPE():
            rope |= {"rope_type": "longrope", **values}
            rope |= {key: list(rope[key]) for key in ("short_factor", "long_factor")}
        case scaling.Proportional():
            rope |= {
                "rope_type": "proportional",
                "factor": rule.factor,
                "partial_rotary_factor": rule.fraction,
            }
    return changes
