"""Faults that the emulated table must notice."""

from cuda.emulation import Mutant

WRONG, STRAY = "wrong result", "AddressSanitizer"
DECODE = "multi_lora_linear-decode-float32"
LONG_ROWS = "logprobs-long-rows-bfloat16"
LINEAR, MATMUL = "multi_lora_linear", "matmul_int8.cuh"
PAGED = "paged_attention", "paged_attention.cu"
SHARED = "paged_attention-shared-float16"
SYNC = "__syncthreads();"

BARRIERS = [
    ("reduce-first", "logprobs", "threads.cuh", f"{SYNC}\n  value", "value", LONG_ROWS, WRONG),
    ("reduce-second", "logprobs", "threads.cuh", f"{SYNC}  // the", "//", LONG_ROWS, WRONG),
    ("scan-first", "gae", "gae.cuh", f"{SYNC}\n  float", "float", "gae-long-float32", WRONG),
    ("scan-second", "gae", "gae.cuh", f"{SYNC}  // the", "//", "gae-long-float32", WRONG),
    ("ring", LINEAR, MATMUL, SYNC, "", DECODE, WRONG),
    ("ring-wait", LINEAR, MATMUL, "<kAhead - 1>", "<kAhead>", DECODE, "copies under way"),
    ("shrink", LINEAR, "lora.cuh", SYNC, "", DECODE, WRONG),
    (
        "ticket",
        "advantages",
        "whiten.cuh",
        "- 1) == gridDim.x - 1",
        "- 1) == 0",
        "advantages-long-float32",
        WRONG,
    ),
]

BOUNDS = [
    ("head-write", *PAGED, "if (column < a.dim) store", "store", SHARED, STRAY),
    (
        "unwritten",
        *PAGED,
        "a.values, stored + key, column, a.dim, start + key <= reach",
        "a.values, stored + key, column, a.dim, true",
        SHARED,
        WRONG,
    ),
    ("quad-write", "gae", "quads.cuh", "if (i < spot.count) to", "to", "gae-gaps-float32", STRAY),
    ("quad-read", "gae", "quads.cuh", "i < count ?", "true ?", "gae-no-mask-float32", STRAY),
    ("tile-rows", LINEAR, MATMUL, "pass * kRowsApart < rows_left", "true", DECODE, STRAY),
    ("tile-write", LINEAR, MATMUL, "if (row < rows) store", "store", DECODE, STRAY),
    (
        "alignment",
        "kl_estimate",
        "quads.cuh",
        " && is_aligned(address, 4 * item_size)",
        "",
        "kl_estimate-gaps-float32",
        "misaligned",
    ),
]

TAILS = [
    ("vocabulary", "logprobs", "logprobs.cu", "i < split.loose;", "false;", LONG_ROWS, WRONG),
    ("gradient", "logprobs", "logprobs.cu", "first < split.loose", "false", LONG_ROWS, WRONG),
    (
        "depth",
        LINEAR,
        MATMUL,
        "ceil_div(weights.width,",
        "ceil_div(weights.width - 63,",
        DECODE,
        WRONG,
    ),
    ("rank", LINEAR, "lora.cuh", "r < lora.rank;", "false;", DECODE, WRONG),
]

MUTANTS = [
    Mutant(f"{kind}-{name}", *rest)
    for kind, rows in {"barrier": BARRIERS, "bounds": BOUNDS, "tail": TAILS}.items()
    for name, *rest in rows
]
