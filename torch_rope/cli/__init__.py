"""The `torch-rope` command, and the functions behind it."""

from torch_rope.cli.commands import main
from torch_rope.cli.tour import demo

__all__ = ["demo", "main"]
