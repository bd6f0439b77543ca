"""The table bites: each bounds mask and each rounding up of a grid, removed alone, fails a case."""

import ast
import importlib
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import fastppo_kernels
from fastppo.backends import TRITON
from fastppo.backends.triton import TritonBackend
from fastppo.check import CASES, run_case

PACKAGE = Path(fastppo_kernels.__file__).parent
BY_ID = {case.id: case for case in CASES}
LINEAR = ["multi_lora_linear-float-activations-bfloat16", "multi_lora_linear-joined-bfloat16"]
ALONE = "multi_lora_linear-one-adapter-decoding-bfloat16"
FOREST = ["attention-packed-window-bfloat16", "attention-forest-bfloat16"]
PAGED = ["paged_attention-wide-group-bfloat16"]
GROUPED = ["grouped_linear-float-activations-bfloat16", "grouped_linear-lora-down-bfloat16"]
WITNESSES = {
    "activation": ["activation-gated-silu-float32"],
    "advantages": ["advantages-no-mask-float32"],
    "attention": FOREST,
    "gae": ["gae-no-mask-float32"],
    "grouped_linear": GROUPED,
    "heads": FOREST,
    "kl_estimate": ["kl_estimate-no-mask-float32"],
    "kl_exact": ["kl_exact-one-row-float32"],
    "logprobs": ["logprobs-one-row-float32"],
    "lora": [*LINEAR, ALONE, "multi_lora_linear-in-place-bfloat16"],
    "multi_lora_linear": [*LINEAR, ALONE, "multi_lora_linear-joined-tall-float16"],
    "norm": ["norm-heads-bfloat16", "norm-branch-bfloat16"],
    "paged_attention": PAGED,
    "policy_loss": ["policy_loss-no-mask-float32", "policy_loss-gspo-no-mask-float32"],
    "rotary": [*PAGED, "attention-normed-bfloat16"],
    "router": ["router-normalised-bfloat16"],
    "sample": ["sample-last-block-float32"],
    "softmax": ["logprobs-one-row-float32"],
    "value_loss": ["value_loss-no-mask-float32"],
    "views": ["kl_estimate-no-mask-float32"],
    "visits": FOREST,
    "whiten": ["whiten-no-mask-float32"],
}
"""For each file, small cases that must notice. All pass in test_cases.py."""


def mutants(path):
    """(line, what was removed, the changed source)."""
    source = path.read_text()
    for index, call in enumerate(ast.walk(ast.parse(source))):
        if not isinstance(call, ast.Call):
            continue
        masked = any(keyword.arg == "mask" for keyword in call.keywords)
        if not masked and ast.unparse(call.func) not in ("cdiv", "tl.cdiv"):
            continue
        tree = ast.parse(source)
        call = list(ast.walk(tree))[index]
        if masked:
            call.keywords = []
        else:
            size, block = call.args
            call.args[0] = ast.BinOp(ast.BinOp(size, ast.FloorDiv(), block), ast.Mult(), block)
        yield call.lineno, "mask" if masked else "tail", ast.unparse(tree)


MUTANTS = [
    pytest.param(path.stem, source, id=f"{path.stem}-{line}-{kind}")
    for path in sorted(PACKAGE.glob("*.py"))
    if path.stem != "tiles"  # any tile gives the right result
    for line, kind, source in mutants(path)
]


@pytest.fixture
def passes_with(monkeypatch, tmp_path):
    """Whether a file's witnesses pass on a copy of the package that has this source for it."""

    def run(name, source):
        shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
        (tmp_path / PACKAGE.name / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        for module in [module for module in sys.modules if module.startswith(PACKAGE.name)]:
            monkeypatch.delitem(sys.modules, module)
        assert tmp_path in Path(importlib.import_module(PACKAGE.name).__file__).parents
        monkeypatch.setitem(vars(TRITON), "kernels", TritonBackend().kernels)
        if name == "paged_attention":  # without splits, nothing reads its log-sums
            split = partial(TRITON.kernels.paged_attention, splits=2)
            monkeypatch.setattr(TRITON.kernels, "paged_attention", split)
        return all(run_case(BY_ID[case], "triton").passed for case in WITNESSES[name])

    return run


@pytest.mark.parametrize("name", WITNESSES)
def test_an_unchanged_copy_passes(passes_with, name):
    assert passes_with(name, ast.unparse(ast.parse((PACKAGE / f"{name}.py").read_text())))


@pytest.mark.parametrize(("name", "source"), MUTANTS)
def test_a_mutant_fails(passes_with, name, source):
    assert not passes_with(name, source)
