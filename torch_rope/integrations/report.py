"""What a function did to a model."""

import re
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """What `patch`, `unpatch`, `swap` or `extend_context` did to a model. Print it to read it.

    Args:
        summary: The outcome, in one sentence.
        changed: By module name, what was done.
        left: By module name, why nothing was done.
        notes: What else to know, such as which loaders can read the saved model.
        needs_fine_tuning: Whether the weights were trained with other positions than the model now has.

    Examples:
        >>> Report("The model is patched.", changed={"rotary_emb": "exact tables"})
        The model is patched.
          changed rotary_emb: exact tables
    """

    summary: str
    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    needs_fine_tuning: bool = False

    def __repr__(self) -> str:
        lines = [self.summary, *_grouped("changed", self.changed), *_grouped("left", self.left)]
        lines += [f"  note: {note}" for note in self.notes]
        if self.needs_fine_tuning:
            lines.append("  The model needs fine-tuning: its weights were trained with other positions.")
        return "\n".join(lines)


def _grouped(verb: str, entries: dict[str, str]) -> list[str]:
    """One line for all the layers that were treated alike."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in entries.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), text), []).append(name or "the model")
    return [
        f"  {verb} {names[0] if len(names) == 1 else f'{pattern} ({len(names)} modules)'}: {text}"
        for (pattern, text), names in groups.items()
    ]
