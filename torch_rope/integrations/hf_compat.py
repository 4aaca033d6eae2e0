"""Every difference between the versions of transformers, each found by a feature and not by a number.

Version 5 keeps a model's rotary settings in one dict, `rope_parameters`, and the other files work with
that. Version 4 spreads them over several keys, called legacy here, and ignores that dict in a saved file.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_rope._core.checks import import_extra
from torch_rope.config.rope_types import MAX_LENGTH, NEOX_NAMES, ORIGINAL_LENGTH, PARTIAL, legacy_keys
from torch_rope.integrations.editing import add_mixin, override, stock_class

OLDEST_VERSION = (4, 57)
GRID_POSITIONS = "grid_positions"  # the keyword under which a vision model passes them down


def import_transformers() -> ModuleType:
    transformers = import_extra("transformers", "hf")
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise ImportError(
            f"transformers {transformers.__version__} is too old: changing its models needs "
            f"{oldest} or later; upgrade it"
        )
    return transformers


def base_config_class() -> Any:
    transformers = import_transformers()
    return getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig


def has_rope_parameters() -> bool:
    return hasattr(import_extra("transformers.modeling_rope_utils", "hf"), "RopeParameters")


def rope_parameters(config: Any) -> dict[str, Any]:
    """A copy of the config's rotary settings, as version 5 spells them; empty if it has none."""
    if has_rope_parameters():
        return dict(getattr(config, "rope_parameters", None) or {})
    if getattr(config, "rope_theta", None) is None:
        return {}
    rope = dict(getattr(config, "rope_scaling", None) or {}, rope_theta=config.rope_theta)
    rope.setdefault("rope_type", rope.get("type", "default"))
    if hasattr(config, PARTIAL):
        rope[PARTIAL] = getattr(config, PARTIAL)
    if rope["rope_type"] == "yarn":
        rope.setdefault(ORIGINAL_LENGTH, config.max_position_embeddings)
    if rope["rope_type"] == "longrope":  # version 4 reads this length at the top, and derives the factor
        original = getattr(config, ORIGINAL_LENGTH, None)
        rope[ORIGINAL_LENGTH] = original or config.max_position_embeddings
        rope |= {"factor": config.max_position_embeddings / original} if original else {}
    return rope


def set_rope_parameters(config: Any, rope: dict[str, Any]) -> None:
    if has_rope_parameters():
        config.rope_parameters = rope
    else:
        vars(config).pop("rope_parameters", None)  # from a file of version 5, and now out of date
        config.update(_legacy_keys_for(rope, config.to_dict()))


def saved_and_loaded(config: Any) -> Any:
    """The config as it would come back from a file. Raises if its class would reject it on the way."""
    if hasattr(config, "validate"):  # version 5 also checks before it saves
        config.validate()
    return type(config).from_dict(config.to_dict())


def add_legacy_keys(entries: dict[str, Any], text_config: Any) -> None:
    """Make a config file mean the same to both versions."""
    rope = rope_parameters(text_config)
    for section in _sections(entries):
        if not has_rope_parameters():
            del section["rope_parameters"]
        elif "rope_theta" in rope and section.get("model_type") == text_config.model_type:
            keys = _legacy_keys_for(rope, section)
            # A class that declares this key would reject a file with text there.
            if isinstance(rope["rope_theta"], str) and hasattr(type(text_config), "rope_theta"):
                del keys["rope_theta"]
            section.update(keys)


def translate_keys(entries: dict[str, Any], config_class: Any) -> None:
    """Respell a config file for the installed version, or refuse it."""
    if has_rope_parameters():
        return
    accepted = inspect.signature(config_class.__init__).parameters.keys()
    for section in _sections(entries):
        rope = section.pop("rope_parameters")
        if not rope:
            continue
        if "rope_theta" not in rope or (
            section is entries and not accepted & {"rope_theta", NEOX_NAMES["rope_theta"]}
        ):
            raise ValueError(
                f"the config has rope_parameters={rope}, which transformers 4 cannot hold for a "
                f"{config_class.model_type!r} model; load it with transformers 5"
            )
        section.update(_legacy_keys_for(rope, section))


def _sections(entries: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The parts of a config file that have `rope_parameters`."""
    if "rope_parameters" in entries:
        yield entries
    for value in list(entries.values()):
        if isinstance(value, dict):
            yield from _sections(value)


def _legacy_keys_for(rope: dict[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    """With what the config's family and its rule need besides."""
    keys = legacy_keys(rope)
    if present.get("model_type", "").startswith("gpt_neox"):
        keys |= {neox: keys[name] for name, neox in NEOX_NAMES.items() if name in keys}
    is_longrope = rope.get("rope_type", rope.get("type")) == "longrope"
    if ORIGINAL_LENGTH in rope and (is_longrope or ORIGINAL_LENGTH in present):
        keys[ORIGINAL_LENGTH] = rope[ORIGINAL_LENGTH]
    if is_longrope:
        keys["rope_scaling"] = _legacy_longrope(keys["rope_scaling"], present[MAX_LENGTH])
    return keys


def _legacy_longrope(rule: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Version 4 derives the factor from the lengths, and its Phi-3 takes no key that it does not need."""
    original, factor = rule.pop(ORIGINAL_LENGTH, max_length), rule.get("factor")
    if factor in (None, max_length / original):
        rule.pop("factor", None)
    elif rule.get("attention_factor") is None:
        rule["attention_factor"] = math.sqrt(1 + math.log(max(factor, 1), original))
    rule.pop("rope_type", None)
    return rule | {"type": "longrope"}


def find_cache(*arguments: Any) -> Any:
    """The cache among a layer's arguments, where it has had several names and places."""
    caches = [each for each in arguments if hasattr(each, "get_seq_length")]
    return caches[0] if caches else None


def cached_length(cache: Any, layer: int, cache_position: Tensor | None) -> Any:
    """Version 4's static cache counts the keys that are not zero, so there the model's count is better."""
    is_static = getattr(cache, "is_compileable", False)
    return cache_position[0] if is_static and cache_position is not None else cache.get_seq_length(layer)


def needs_equal_widths(cache: Any, cache_position: Tensor | None) -> bool:
    """The static cache that is told its position is version 4's, which makes values as wide as keys."""
    return cache_position is not None and getattr(cache, "is_compileable", False)


def holds_adapter(model: Any) -> bool:
    """Whether transformers' own `add_adapter` or `load_adapter` was used; saving then writes only that."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def vit_attentions(base: Any) -> dict[str, tuple[str, str]]:
    """The names of a ViT's attention modules, each with those of its query and key projections."""
    return {
        name: projections
        for name, module in base.named_modules()
        for projections in (("q_proj", "k_proj"), ("query", "key"))
        if hasattr(module, projections[0])
    }


def drops_keywords(base: Any) -> bool:
    """Version 4's GPT-2, BERT and ViT hand a head mask to each attention, and no positions."""
    return hasattr(base, "get_head_mask")


def send_positions(base: Any, wanted: bool) -> None:
    """See to it that a call's positions reach the attention layers of a base model."""
    if not drops_keywords(base):
        return
    if wanted:
        base._argument_names = tuple(inspect.signature(stock_class(base).forward).parameters)[1:]
        add_mixin(base, SendsPositions)
    for name, layer in base.named_modules():
        if name.endswith("crossattention"):
            override(layer, IgnoresPositions if wanted else None)


class HeadMask(NamedTuple):
    """A head mask or None, with the positions that travel to the attention in its place."""

    mask: Tensor | None
    positions: Tensor | None


class SendsPositions:
    """Goes ahead of a base model that `drops_keywords`."""

    _argument_names: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.update({self._argument_names[index]: each for index, each in enumerate(args)})
        positions = kwargs.pop(GRID_POSITIONS, kwargs.get("position_ids"))
        kwargs["head_mask"] = HeadMask(kwargs.get("head_mask"), positions)
        return super().forward(**kwargs)  # type: ignore[misc]

    def get_head_mask(self, head_mask: HeadMask, layers: int) -> list[HeadMask]:
        masks = super().get_head_mask(head_mask.mask, layers)  # type: ignore[misc]
        return [HeadMask(mask, head_mask.positions) for mask in masks]


def receive_positions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Tensor | None]:
    """An attention's arguments as its stock code takes them, and the positions that came with them."""
    positions = kwargs.pop(GRID_POSITIONS, kwargs.get("position_ids"))
    for each in (*args, *kwargs.values()):
        if isinstance(each, HeadMask):
            positions = each.positions
    args = tuple(each.mask if isinstance(each, HeadMask) else each for each in args)
    kwargs = {name: each.mask if isinstance(each, HeadMask) else each for name, each in kwargs.items()}
    return args, kwargs, positions


class IgnoresPositions:
    """Goes ahead of cross-attention, which gets the same head mask."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, _ = receive_positions(args, kwargs)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class CausalMask(nn.Module):
    """Stands for the square of booleans that version 4's GPT-2 slices, at any size."""

    empty: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("empty", torch.empty(0, device=device), persistent=False)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        keys = torch.arange(index[-1].stop, device=self.empty.device)
        return keys <= keys[index[-2], None]


def lift_length_limits(base: Any, bounded: bool) -> None:
    """Version 4 keeps more buffers that are as long as the learned table."""
    if not drops_keywords(base):
        return
    for module in list(base.modules()):
        if "masked_bias" in dict(module.named_buffers(recurse=False)):
            del module.bias
            module.bias = CausalMask(module.masked_bias.device)
    if not bounded and hasattr(getattr(base, "embeddings", None), "token_type_ids"):
        del base.embeddings.token_type_ids
