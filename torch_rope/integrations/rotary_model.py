"""A patched transformers model whose layers all rotate alike, and the ways to change that rotation."""

import copy
from typing import Any

from torch_rope.config.record import encoding_to_dict, settings_of
from torch_rope.config.rope_types import MAX_LENGTH, PARTIAL, without_scaling, write_fraction, write_scaling
from torch_rope.config.rotary import head_width
from torch_rope.config.values import Values
from torch_rope.encodings import RotaryEmbedding
from torch_rope.integrations import stored
from torch_rope.integrations.editing import Unrecognised, override, stock_class
from torch_rope.integrations.frequency_buffers import watch_buffers
from torch_rope.integrations.hf_compat import rope_parameters, saved_and_loaded, set_rope_parameters
from torch_rope.integrations.patching import (
    install_kernels,
    install_tables,
    rotary_modules,
    rotations_of,
    set_tables,
    tables_of,
)
from torch_rope.integrations.probing import StockTables
from torch_rope.integrations.report import Report
from torch_rope.integrations.rotary_tables import EVERY_LAYER, ExactTables
from torch_rope.scaling import DynamicNTK


class RotaryModel:
    """A change starts from the model as it was before `extend_context`, unless `keep_context` is set."""

    def __init__(self, model: Any, keep_context: bool = False) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.record = stored.read(model.config)
        if stored.swaps_in(self.record):
            raise self._refusal(
                "swap has replaced its own code; give swap an encoding with the rule that you want"
            )
        stored.reveal_theta(model.config)
        self.removed_context = None if keep_context else self.record.pop("context", None)
        if self.removed_context:
            self.config.max_position_embeddings = self.removed_context["max_position_embeddings"]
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
        if not rope_parameters(self.config):
            raise self._refusal("its config has no rotary keys in which to save other settings")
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
        # The attributes count, and not the family's row: a config class may compute or rename them.
        keys = ("qk_rope_head_dim", "head_dim", "hidden_size", "num_attention_heads")
        sizes = {key: size for key in keys if (size := getattr(self.config, key, None))}
        return head_width(Values(sizes, {"latent": keys[0] in sizes, "reads_head_dim": True}))

    def encoding(self) -> RotaryEmbedding:
        """What the model rotates with now."""
        if "encoding" in self.record:
            return self.tables.encoding
        geometry: dict[str, Any] = {"head_dim": self.head_dim, "interleaved": self._pairs_neighbours}
        return RotaryEmbedding(**settings_of(self.tables.encoding) | geometry)

    def set_encoding(self, encoding: RotaryEmbedding) -> None:
        """It goes into the model's own config if that can express it, and otherwise into the record."""
        self.tables = ExactTables(encoding, self.tables.form)
        paired_alike = encoding.interleaved == self._pairs_neighbours
        width, stock_width = encoding.rotary_dim, self._stock.encoding.rotary_dim
        fits = width == stock_width or all(each.partial for each in self.rotations)
        native = paired_alike and fits and self._write_native(encoding)
        for module in self.modules:
            set_tables(module, {EVERY_LAYER: self.tables})
        self.record.pop("encoding", None)
        if native:
            return
        self.record["encoding"] = encoding_to_dict(encoding)
        if not paired_alike or width != stock_width:
            for attention, rotations in self.attentions.values():
                rotations.update({key: each.paired(encoding) for key, each in rotations.items()})
                override(attention, bindings=rotations)

    def save_record(self) -> None:
        self.record.pop("rope_theta", None)
        if stored.needs_our_loader(self.record):
            self.record["rope_theta"] = rope_parameters(self.config)["rope_theta"]
        stored.write(self.model.config, self.record)
        stored.hide_theta(self.model.config)

    def removal_note(self) -> str:
        context: Any = self.removed_context
        return (
            f"the {context['method']!r} extension of its context from {context['trained_length']:,} to "
            f"{context['length']:,} tokens was removed"
        )

    def _write_native(self, encoding: RotaryEmbedding) -> bool:
        """Put the encoding in the config, if a stock module loaded from that config computes it."""
        if encoding.learnable or encoding.frequencies().ndim > 1:
            return False
        candidate, module_class = copy.deepcopy(self.config), stock_class(self.modules[0])
        self._write_keys(candidate, encoding)
        try:
            reloaded = saved_and_loaded(candidate)
        except Exception:  # each config class rejects settings with an error of its own
            return False
        try:
            if not StockTables(module_class, reloaded).agrees_with(self.tables):
                return False
        except Unrecognised:
            return False
        self._write_keys(self.config, encoding)
        for module in self.modules:  # so that unpatch leaves stock code with the new settings
            fresh = module_class(self.config)
            for name, buffer in fresh.named_buffers():
                setattr(module, name, buffer.to(getattr(module, name).device))
            vars(module).pop("long_inv_freq", None)
            vars(module).update({k: v for k, v in vars(fresh).items() if k[0] != "_" and k != "training"})
            watch_buffers(module, module_class(self.config))
        self._stock = self.tables
        return True

    def _write_keys(self, config: Any, encoding: RotaryEmbedding) -> None:
        present = rope_parameters(config)
        rope = without_scaling(present)
        if encoding.rotary_dim != self._stock.encoding.rotary_dim or present["rope_type"] == "proportional":
            rope[PARTIAL] = write_fraction(encoding.rotary_dim, encoding.head_dim)
        keys = write_scaling(encoding.scaling, encoding.theta, encoding.rotary_dim)
        if isinstance(encoding.scaling, DynamicNTK):  # under any other rule, the model keeps its own length
            config.max_position_embeddings = keys[MAX_LENGTH]
        set_rope_parameters(config, rope | keys["rope_parameters"])

    def _refusal(self, reason: str) -> ValueError:
        return Unrecognised(f"the rotation of this {type(self.model).__name__} cannot be changed: {reason}")


def _is_for_images(module: Any) -> bool:
    return any(tables.form.axes_last for tables in tables_of(module).values())
