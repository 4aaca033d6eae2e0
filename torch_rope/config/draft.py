"""A recipe in the making, where the caller's overrides meet the config."""

from collections.abc import Callable, Mapping
from typing import Any

from torch_rope.config.description import Recipe


class Draft:
    """Collects settings one by one. An overridden one is never read, so an override settles its refusal."""

    def __init__(self, kind: str, overrides: Mapping[str, Any]) -> None:
        self.kind = kind
        self.overrides = overrides
        self.settings: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self.notes: list[str] = []

    def settle(self, name: str, read: Callable[[], Any], origin: str = "family") -> Any:
        if name in self.overrides:
            return self.overrides[name]
        try:
            self.settings[name] = read()
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{error}; correct the config, or pass {name}=") from None
        self.origins[name] = origin
        return self.settings[name]

    def finish(self) -> Recipe:
        origins = self.origins | dict.fromkeys(self.overrides, "override")
        return Recipe(self.kind, {**self.settings, **self.overrides}, origins, tuple(self.notes))
