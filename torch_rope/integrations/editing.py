"""Change how one module instance behaves, and no other.

The instance moves to a subclass of its own class. Unlike a `forward` set on the instance, that survives
deepcopy, pickling, `torch.compile` and transformers' kernel selection, and it is undone by moving back.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

Bindings = tuple[tuple[str, Any], ...]
Mixins = type | tuple[type, ...] | None
# Where torch keeps a module's children, tensors and hooks. Other dicts are the model's own business.
_REGISTRIES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


class Unrecognised(ValueError):
    """A module or function is not one that can be replaced. The message says why."""


class View:
    """An object with a few attributes replaced, for the length of one call."""

    def __init__(self, original: Any, replaced: dict[str, Any]) -> None:
        self._original, self._replaced = original, replaced

    def __getattr__(self, name: str) -> Any:
        if name in self._replaced:
            return self._replaced[name]
        # torch.compile in 2.6 follows only an error that it sees raised.
        if not hasattr(self._original, name):
            raise AttributeError(name)
        return getattr(self._original, name)


def stock_class(module: nn.Module) -> Any:
    """The class that the module had before any change."""
    return getattr(type(module), "_stock_class", type(module))


def is_changed(module: nn.Module) -> bool:
    return stock_class(module) is not type(module)


def check_unmodified(module: nn.Module) -> None:
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        raise Unrecognised("other code has replaced its forward")


def override(module: nn.Module, mixin: type | None = None, bindings: Mapping[str, Any] | None = None) -> None:
    """Put `mixin` ahead of the stock class, and give new values to global names that its methods use.

    This replaces any earlier override. The values must be hashable and picklable.
    """
    _set_class(module, _subclass(stock_class(module), mixin, tuple((bindings or {}).items())))


def add_mixin(instance: Any, mixin: type) -> None:
    """Put `mixin` ahead of the class of a module or a config, and keep any earlier override."""
    if not isinstance(instance, mixin):
        mixins, bindings = getattr(type(instance), "_override", ((), ()))
        _set_class(instance, _subclass(stock_class(instance), (mixin, *mixins), bindings))


def drop_mixins(module: nn.Module, *unwanted: type) -> None:
    """Undo `add_mixin`."""
    mixins, bindings = getattr(type(module), "_override", ((), ()))
    if (kept := tuple(each for each in mixins if each not in unwanted)) != mixins:
        _set_class(module, _subclass(stock_class(module), kept, bindings))


def restore(module: nn.Module) -> None:
    _set_class(module, stock_class(module))


def globals_used(module_class: type) -> dict[str, Any]:
    """The global names that the methods of a class read, with their present values."""
    return {name: scope[name] for name, scope in _scopes(module_class).items()}


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """If the block raises, every module gets its class, attributes, children, tensors and hooks back."""
    roll_back = _snapshot(model)
    try:
        yield
    except BaseException:
        roll_back()
        raise


@contextmanager
def temporarily(model: nn.Module) -> Iterator[None]:
    """The same, whether or not the block raises."""
    roll_back = _snapshot(model)
    try:
        yield
    finally:
        roll_back()


def _snapshot(model: nn.Module) -> Callable[[], None]:
    saved = [(module, type(module), dict(vars(module))) for module in model.modules()]
    registries = [
        (attributes[name], copy.copy(attributes[name]))
        for _, _, attributes in saved
        for name in _REGISTRIES
        if isinstance(attributes.get(name), dict | set)
    ]

    def roll_back() -> None:
        for module, module_class, attributes in saved:
            module.__class__ = module_class
            _refill(vars(module), attributes)
        for registry, content in registries:
            _refill(registry, content)

    return roll_back


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients. Each module then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _refill(container: Any, content: Any) -> None:
    container.clear()
    container.update(content)


def _set_class(module: nn.Module, module_class: type) -> None:
    module.__class__ = module_class
    # accelerate keeps the bound method that it wrapped, and leaves it on the instance when its hook goes.
    for name in ("_old_forward", "forward"):
        method = vars(module).get(name)
        if inspect.ismethod(method) and method.__self__ is module:
            setattr(module, name, module_class.forward.__get__(module))  # type: ignore[attr-defined]


@functools.cache
def _subclass(stock: type, mixin: Mixins, bindings: Bindings) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__() if isinstance(self, nn.Module) else vars(self)
        return _blank_instance, (stock, mixin, bindings), state

    mixins = (mixin,) if isinstance(mixin, type) else mixin or ()

    methods: dict[str, Any] = {
        name: _rebind(method, dict(bindings))
        for name, method in _methods(stock).items()
        if _names(inspect.unwrap(method)) & dict(bindings).keys()
    }
    # transformers and accelerate find modules by the name of their class.
    identity: dict[str, Any] = {
        "__module__": stock.__module__,
        "_stock_class": stock,
        "__reduce_ex__": reduce,
    }
    identity["_override"] = mixins, bindings
    rebound = type(stock.__name__, (stock,), methods | identity) if methods else stock
    if not mixins:
        return rebound
    changed = type(stock.__name__, (*mixins, rebound), identity)
    if issubclass(changed, nn.Module) and changed.forward is not rebound.forward:  # type: ignore[attr-defined]
        # `generate` and `Trainer` read the names of the arguments.
        changed.forward = forward = _rebind(changed.forward, None)  # type: ignore[method-assign]
        forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return changed


def _blank_instance(stock: type, mixin: Mixins, bindings: Bindings) -> object:
    return object.__new__(_subclass(stock, mixin, bindings))


def _methods(module_class: type) -> dict[str, FunctionType]:
    own_classes = [base for base in reversed(module_class.__mro__) if base not in nn.Module.__mro__]
    members = {name: member for base in own_classes for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if name != "__init__" and inspect.isfunction(member) and inspect.isfunction(inspect.unwrap(member))
    }


@functools.cache
def _scopes(module_class: type) -> dict[str, dict[str, Any]]:
    return {
        name: function.__globals__
        for function in map(inspect.unwrap, _methods(module_class).values())
        for name in _names(function)
        if name in function.__globals__
    }


def _names(function: Callable[..., Any]) -> set[str]:
    return set(function.__code__.co_names)


def _rebind(function: Any, bindings: dict[str, Any] | None) -> FunctionType:
    """A copy of a function that sees `bindings` among its globals, with its decorators around it."""
    scope, closure = function.__globals__, function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None and bindings is not None:
        # Given a `__name__`, torch.compile would look the names up in the module of that name.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | bindings
    elif wrapped is not None:
        inner = _rebind(wrapped, bindings)
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in closure or ())
        if not any(cell.cell_contents is inner for cell in closure):
            raise Unrecognised(f"{function.__qualname__} has a decorator that hides the function it wraps")
    # torch.compile caches by code object, so the copy gets its own.
    clone = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(clone, function)
    if wrapped is None:
        del clone.__wrapped__  # type: ignore[attr-defined]
    else:
        clone.__wrapped__ = inner  # type: ignore[attr-defined]
    return clone
