"""Arguments in, one function call, and its result printed."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch_rope import __version__
from torch_rope.cli.terminal import printable
from torch_rope.cli.tour import demo


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input is one line on standard error."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"torch-rope {arguments.command}: error: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _demo(arguments: argparse.Namespace) -> None:
    """Tour the library in a few seconds, offline."""
    if arguments.json:
        print(json.dumps(demo(say=lambda line: None)))
    else:
        demo()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-rope", description="See, compare and look up position encodings.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Any]) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added

    command(_demo).add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser
