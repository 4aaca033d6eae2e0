"""The rules that keep the source easy to follow."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "torch_rope"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text("utf-8")
    for path in PACKAGE.rglob("*.py")
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for name in node.names:
                yield f"{node.module}.{name.name}" if f"{node.module}.{name.name}" in MODULES else node.module


def test_no_import_circles_even_inside_functions():
    graph = {name: set(imports(source)) for name, source in MODULES.items()}
    for name in ("encodings.rotary", "attention.block", "attention.latent"):  # their from_config classmethods
        graph[f"torch_rope.{name}"].remove("torch_rope.config")
    order = list(TopologicalSorter(graph).static_order())
    assert (
        order.index("torch_rope.rotation")
        < order.index("torch_rope.encodings")
        < order.index("torch_rope.config")
    )


def test_private_names_of_torch_stand_in_compat_alone():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|from torch(\.\w+)* import .*\b_[a-zA-Z]")
    assert [name for name, source in MODULES.items() if private.search(source)] == ["torch_rope._core.compat"]
