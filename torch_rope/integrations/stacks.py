"""The parts of a model that `swap` changes one by one, and small inputs on which each of them runs."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_rope.integrations.editing import Unrecognised, evaluating

SIDES = ("encoder", "decoder")
ROLES = (*SIDES, "text", "vision", "audio")
# Sizes that differ, so that a tensor's shape shows which axis is which.
BATCH, TOKENS, OTHER_TOKENS = 2, 5, 3
_MAIN_INPUTS = ("input_features", "input_ids", "pixel_values")


@dataclass
class Stack:
    """Layers that attend within one sequence, with the embeddings before them."""

    name: str
    module: Any
    main_input: str  # one of _MAIN_INPUTS, or "inputs" for the vectors that a model of the user's takes
    is_pretrained: bool = True

    @property
    def is_vision(self) -> bool:
        return self.main_input == "pixel_values"

    @property
    def roles(self) -> list[str]:
        """The values of `stack=` that choose it. The first names it in a saved record."""
        medium = {"pixel_values": "vision", "input_features": "audio"}.get(self.main_input, "text")
        *outer, last = self.name.split(".")
        return [*{last} & set(SIDES), medium, *[name for name in outer if name in SIDES]]

    def path(self, name: str) -> str:
        """The name that a submodule has in the whole model."""
        return ".".join(filter(None, (self.name, name)))


@dataclass(frozen=True)
class Example:
    """Arguments of a stack. The two rows of its tokens differ in the last token alone."""

    main: Tensor
    key: str | None  # None passes it first
    others: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    seq_dim: int = 1

    def run(self, module: nn.Module, main: Tensor | None = None, **options: Any) -> Any:
        weight = first_weight(module)

        def placed(x: Any) -> Any:
            """As the model is now: it may be moved or cast between two swaps."""
            if not isinstance(x, Tensor):
                return x
            device = "cpu" if weight.is_meta else weight.device
            return x.to(device, weight.dtype if x.is_floating_point() else x.dtype, copy=True).contiguous()

        main = placed(self.main if main is None else main)
        options = {name: placed(each) for name, each in self.options} | options
        with evaluating(module):  # dropout would draw from the user's random stream
            return (
                module(main, *map(placed, self.others))
                if self.key is None
                else module(**{self.key: main}, **options)
            )

    def constant(self, tokens: int | None = None) -> Tensor:
        """An input whose tokens are all alike."""
        shape = list(self.main.shape)
        shape[self.seq_dim] = tokens or shape[self.seq_dim]
        return self.main.flatten()[0].expand(shape)


def first_weight(module: nn.Module) -> Tensor:
    """It stands for the module's device and dtype."""
    weight = next((each for each in module.parameters() if each.is_floating_point()), None)
    if weight is None or (weight.is_meta and not any(hasattr(each, "_hf_hook") for each in module.modules())):
        raise Unrecognised("it has no weights with values, and swap has to run it; load the weights first")
    return weight


def arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def pretrained_stacks(module: nn.Module, name: str = "") -> list[Stack]:
    """The innermost models within a transformers model that take tokens, an image or audio features."""
    if isinstance(module, nn.ModuleList):
        return []
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
    inner = [stack for path, child in children for stack in pretrained_stacks(child, path)]
    if inner or "config" not in vars(module):
        return inner
    names = arguments_of(module)
    if "decoder_input_ids" in names:  # its two stacks would pass for one
        return []
    main = next((name for name in names[:2] if name in _MAIN_INPUTS), None)
    has_layers = any(isinstance(each, nn.ModuleList) for each in module.modules())
    is_model = hasattr(module, "save_pretrained") or type(module).__name__.endswith(("Transformer", "coder"))
    return [Stack(name, module, main)] if main and has_layers and is_model else []


def own_stack(model: nn.Module) -> Stack:
    """A model from outside transformers. Its first layers show what it takes."""
    if _patch_sizes(model):
        return Stack("", model, "pixel_values", False)
    has_tokens = any(isinstance(each, nn.Embedding) for each in model.modules())
    return Stack("", model, "input_ids" if has_tokens else "inputs", False)


def examples(stack: Stack) -> Iterator[Example]:
    """Guesses, the likeliest first."""
    module = stack.module
    key = stack.main_input if stack.is_pretrained else None
    if stack.is_vision:
        channels = next((each.in_channels for each in module.modules() if isinstance(each, nn.Conv2d)), 3)
        yield from (Example(noise(1, channels, *size), key) for size in _image_sizes(module))
        return
    if stack.main_input == "input_features":
        sizes = vars(module.config)
        yield Example(
            noise(1, sizes.get("num_mel_bins", 80), 2 * sizes.get("max_source_positions", TOKENS)), key
        )
        return
    tokens = torch.arange(4, 4 + TOKENS, device="cpu").repeat(BATCH, 1)
    tokens[1, -1] = 3
    if stack.is_pretrained:
        options = (("use_cache", False),) if "use_cache" in arguments_of(module) else ()
        if "decoder" in stack.roles and "encoder_hidden_states" in arguments_of(module):
            memory = noise(1, OTHER_TOKENS, getattr(module.config, "hidden_size", 1)).repeat(BATCH, 1, 1)
            yield Example(tokens, key, options=(*options, ("encoder_hidden_states", memory)))
        yield Example(tokens, key, options=options)
        return
    widths = [each.in_features for each in module.modules() if isinstance(each, nn.Linear)][:1]
    for main in (tokens, tokens % 2, *[noise(10, width)[tokens] for width in widths]):
        for seq_dim in (1, 0):
            laid_out = main.transpose(1, seq_dim).contiguous()
            for others in ((), (None,), (laid_out.narrow(seq_dim, 0, OTHER_TOKENS),)):
                yield Example(laid_out, None, others, seq_dim=seq_dim)


def noise(*shape: int) -> Tensor:
    """A view of few values, since the example stays with the model."""
    strides = [1 + 2 * axis for axis in reversed(range(len(shape)))]
    count = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    values = torch.randn(count, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    return values.as_strided(shape, strides)


def _patch_sizes(module: nn.Module) -> list[tuple[int, ...]]:
    return [each.stride for each in module.modules() if isinstance(each, nn.Conv2d) and min(each.stride) > 1]


def _image_sizes(module: nn.Module) -> list[tuple[int, ...]]:
    """Those that the model states, and then those that would fill one of its tables."""
    holders = [getattr(module, "config", None), *module.modules()]
    stated = [getattr(each, name, None) for each in holders for name in ("image_size", "img_size")]
    sides = {
        math.isqrt(each.shape[-2]) for each in (*module.parameters(), *module.buffers()) if each.ndim == 3
    }
    stated += [side * patch[0] for patch in _patch_sizes(module)[:1] for side in (*sorted(sides - {1}), 4)]
    sizes = [(size, size) if isinstance(size, int) else size for size in stated]
    return list(dict.fromkeys(tuple(map(int, size)) for size in sizes if isinstance(size, tuple | list)))
