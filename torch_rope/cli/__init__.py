"""The `torch-rope` command, and the functions behind it."""

from torch_rope.cli.commands import main
from torch_rope.cli.comparison import compare
from torch_rope.cli.demonstration import demo
from torch_rope.cli.evaluation import perplexity
from torch_rope.cli.figures import plot_losses, plot_recall
from torch_rope.cli.inspection import format_inspection, inspect_config
from torch_rope.cli.plotting import plot_config
from torch_rope.cli.recollection import recall

__all__ = [
    "compare",
    "demo",
    "format_inspection",
    "inspect_config",
    "main",
    "perplexity",
    "plot_config",
    "plot_losses",
    "plot_recall",
    "recall",
]
