"""What ``lightning_modules`` imports, counting imports for types and inside functions."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import torchmc

ROOT = Path(__file__).parents[2]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("lightning_modules/**/*.py"))
}
PUBLIC = {
    "torchmc",
    "torchmc.__file__",
    *(f"torchmc.{name}" for name in torchmc.__all__),
    *(f"torchmc.functional.{name}" for name in torchmc.functional.__all__),
    *(f"torchmc.plots.{name}" for name in dir(torchmc.plots) if name.startswith("plot_")),
    "torchmc.plots",
    "torchmc.command.one_line_errors",
    "torchmc.export.to_onnx",
    "torchmc.extras.require",
    "torchmc.files.check_version",
    "torchmc.files.replacing",
    "torchmc.tables.TableError",
    "torchmc.tables.read_labelled",
    "torchmc.tables.read_table",
    "torchmc.tables.write_results",
}


def names_used(source):
    """Each imported name, and each whole chain of attributes, as a dotted path."""
    nodes = list(ast.walk(ast.parse(source)))
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would go unseen"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and node not in inner:
            yield ast.unparse(node)


def private_names(source):
    return {name for name in names_used(source) if name.split(".")[0] == "torchmc"} - PUBLIC


@pytest.mark.parametrize("module", MODULES)
def test_only_torchmcs_public_names_are_used(module):
    assert private_names(MODULES[module].read_text("utf-8")) == set()


@pytest.mark.parametrize(
    "source",
    [
        "import torchmc._ops",
        "def read():\n    from torchmc.tables import open_table",
        "import torchmc\ntorchmc.tables.open_table(path)",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


def test_imports_make_no_circle():
    def imported(path):
        # `from package import module` counts as importing both.
        names = set(names_used(path.read_text("utf-8")))
        return {*names, *(name.rpartition(".")[0] for name in names)} & set(MODULES)

    graph = {module: imported(path) for module, path in MODULES.items()}
    assert "lightning_modules.study.study" in graph["lightning_modules.study"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle
