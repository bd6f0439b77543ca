"""The shape of the package: the direction of imports, and what stays in one place."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {x.relative_to(ROOT / "fastppo"): x.read_text() for x in ROOT.glob("fastppo/**/*.py")}

# A part imports only from lower rows.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"commands"},
    {"bench", "report", "trl"},
    {"train"},
    {"runs"},
    {"config"},
    {"check", "patches"},
    {"model", "data"},
    {"text", "ops"},
    {"hardware"},
    {"backends"},
    {"reference"},
    {"guest", "weights", "ranks", "memory", "hub"},
    {"errors", "escapes", "version", "files", "names", "run_files"},
]
HEIGHT = {part: -row for row, parts in enumerate(LAYERS) for part in parts}
MODULES = {
    ".".join(("fastppo", *path.with_suffix("").parts)).removesuffix(".__init__"): source
    for path, source in SOURCES.items()
}


def imported(source):
    """The modules of fastppo that a source names: in functions and for type checking too."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import hides its direction"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in inner}
    return found & MODULES.keys()


def part_of(module):
    return [*module.split("."), "__init__"][1]


GRAPH = {module: imported(source) for module, source in MODULES.items()}


def edges():
    return {(part_of(module), part_of(x)) for module, targets in GRAPH.items() for x in targets}


def test_imports_go_one_way():
    assert {("commands", "train"), ("train", "runs"), ("model", "text")} <= edges()
    assert [(a, b) for a, b in edges() if a != b and HEIGHT[a] <= HEIGHT[b]] == []


def test_no_modules_import_each_other():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_the_triton_kernels_need_nothing_of_the_package():
    assert not any(imported(x.read_text()) for x in ROOT.glob("kernels/**/*.py"))


def test_the_trainers_load_no_reader_until_given_a_path_and_a_worker_no_torch():
    trainers = "".join(source for path, source in SOURCES.items() if path.parts[0] == "train")
    assert not re.search(r"^from fastppo(\.| import )data", trainers, re.M)
    assert {b for a, b in edges() if a == "guest"} == {"guest", "errors"}


def test_drop_in_kernels_need_nothing_of_the_model():
    reached = {b for a, b in edges() if a in ("patches", "ops", "check")}
    assert reached.isdisjoint({"model", "text", "data", "hub"})


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"AutoTokenizer|apply_chat_template|\btokenizer(\.[a-z_]+)?\(", {"text", "bench"}),
        (r"is_encoder_decoder|isinstance\([^)]*Decoder", set()),
        (r"algorithm [!=]= ", set()),
        (r"os\.replace\(.*\bname\b|\.rename\(", {"files.py"}),
        (
            r'"(run\.json|checkpoint\.safetensors|(metrics|samples|alarms)\.jsonl)"',
            {"run_files.py"},
        ),
        (r"(get|has)attr\((self\.)?_?(sampler|trainer|objective)", set()),
    ],
)
def test_only_its_home_knows(pattern, homes):
    assert {
        path.parts[0] for path, source in SOURCES.items() if re.search(pattern, source)
    } <= homes


def test_a_class_name_has_one_meaning():
    sources = [*SOURCES.values(), *(x.read_text() for x in ROOT.glob("kernels/**/*.py"))]
    names = Counter(x for source in sources for x in re.findall(r"^class (\w+)", source, re.M))
    names["DPOTrainer"] -= 1  # that of fastppo.trl must have TRL's name
    assert [name for name, count in names.items() if count > 1] == []
