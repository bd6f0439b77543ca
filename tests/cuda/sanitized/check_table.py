"""The shared table on the emulated kernels, and on kernels with a fault put in."""

import os
from functools import partial

import pytest
import torch
from cuda.mutants import MUTANTS

from fastppo.backends.cuda import DECODE_ROWS, OPS
from fastppo.check import CASES, Case, attention_calls, layer_calls, run_case, token_calls
from fastppo.check.runner import TOLERANCE, evaluate, poisoned_outputs

OURS = {case.id: case for case in CASES if case.op in OPS and not case.cpu_only}
OURS = {name: case for name, case in OURS.items() if "in-place" not in name}  # that is Triton's


def reaches_our_kernels(case):
    """The rest show that the linear hands them on."""
    if case.op == "paged_attention":
        return case.dtype != torch.float32
    options = case.run.keywords
    rows = options.get("rows") or torch.Size(options["shape"][:-1]).numel()
    if case.op == "multi_lora_linear":
        return 0 < rows <= DECODE_ROWS and "stored" not in options
    return rows > 0 or case.op in ("whiten", "advantages")  # these write their moments even so


@pytest.mark.parametrize("name", OURS)
def test_case_matches_float64_and_no_bit_depends_on_the_schedule(emulated, name):
    result = run_case(OURS[name], "cuda")
    assert result.passed, result
    assert not result.skipped
    assert (emulated.launches.value > 0) == reaches_our_kernels(OURS[name])
    runs = []
    for emulated.descending.value in (0, 1):
        with poisoned_outputs():
            runs.append(evaluate(OURS[name], "cuda", "cpu"))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (token_calls.advantages, {"shape": (1031, 3)}),
        (token_calls.whiten, {"shape": (1031, 1021), "offset": 1e4}),
        (token_calls.gae, {"shape": (2, 0)}),
        (token_calls.gae, {"shape": (2, 3, 2, 9), "layout": "sliced", "mask_dtype": torch.half}),
        (token_calls.gae, {"shape": (3, 9), "mask_dtype": torch.int32}),
    ],
    ids=["more-rows-than-blocks", "more-quads-than-threads", "no-columns", "4d", "int32-mask"],
)
def test_shapes_that_only_these_kernels_tell_apart(call, options):
    result = run_case(Case(call.__name__, "extra", partial(call, **options)), "cuda")
    assert result.passed, result


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_a_linear_of_several_tiles_each_way_and_five_splits(dtype):
    call = partial(layer_calls.multi_lora_linear, shape=(37, 2320), out=132, activations="float")
    result = run_case(Case("multi_lora_linear", "extra", call, dtype), "cuda")
    assert result.passed, result


@pytest.mark.parametrize("window", [0, 37])
def test_a_warp_that_walks_several_pages_of_the_widest_heads(emulated, window):
    emulated.kernels.paged_attention = partial(emulated.kernels.paged_attention, splits=4)
    options = {"lengths": (131, 35), "shared_pages": 1, "group": 1, "window": window}
    call = partial(attention_calls.paged_attention, head_dim=128, **options)
    result = run_case(Case("paged_attention", "extra", call, torch.float16, 3e-3), "cuda")
    assert result.passed, result


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_a_mutant_fails(emulated, mutant, capfd):
    case = OURS[mutant.case]
    if (child := os.fork()) == 0:  # the sanitizer ends the process
        try:
            emulated.load(mutant.name)
            for emulated.descending.value in (0, 1):
                result = run_case(case, "cuda")
                if not result.passed and result.where.startswith(("output", "gradient")):
                    os.write(2, b"wrong result")
                    break
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert mutant.sign in capfd.readouterr().err
