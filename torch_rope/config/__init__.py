"""From a model's config to the encoding that the model was trained with, or a clear refusal; and back."""

from torch_rope.config.attention import attention_from_config, latent_attention_from_config
from torch_rope.config.description import Description, LayerDescription, Recipe
from torch_rope.config.export import to_config
from torch_rope.config.loader import describe, from_config, rotary_from_config
from torch_rope.config.source import Source, presets

__all__ = [
    "Description",
    "LayerDescription",
    "Recipe",
    "Source",
    "attention_from_config",
    "describe",
    "from_config",
    "latent_attention_from_config",
    "presets",
    "rotary_from_config",
    "to_config",
]
