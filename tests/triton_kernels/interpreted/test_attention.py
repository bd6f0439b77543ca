"""What the table does not reach in the attention kernels: their tiles, and what they skip."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fastppo.backends import TRITON
from fastppo.check import CASES, attention_calls, run_case
from fastppo.check.runner import Case
from fastppo.ops.forest import grow
from fastppo.ops.paged_attention import new_pages, paged_attention
from fastppo.reference.attention import AttentionShape
from fastppo.reference.paged_attention import PAGE, Places
from fastppo_kernels.attention_tiles import TILE_SETS
from fastppo_kernels.visits import forest_visits, spans_of, visits_of

PAGED = sys.modules["fastppo_kernels.paged_attention"]  # the package's attribute is the function
SHAPE = AttentionShape(1, 2, 16, 32, 32, 48, 16, 0, False, 0, 0.25, 0.0)
TOLERANCE = {torch.float32: 0.0, torch.float16: 3e-3}
"""In float16 the rotated heads and the softmax are rounded on the way, as is the result."""


def check(call, dtype, **options):
    case = Case(call.__name__, "own", partial(call, **options), dtype, TOLERANCE[dtype])
    result = run_case(case, "triton")
    assert result.passed, result


@pytest.mark.parametrize(
    ("dtype", "dim"),
    [(torch.float16, 5), (torch.float16, 201), (torch.float32, 70)],
)
def test_odd_heads_and_those_cut_into_columns(dtype, dim):
    heads = {"head_dim": dim, "rotary_dim": 4, "group": 1}
    check(attention_calls.attention, dtype, lengths=(9, 12), shared=(5,), past=3, **heads)
    check(attention_calls.paged_attention, dtype, lengths=(7, 3), **heads)


def test_half_precision_over_several_blocks():
    forest = {"lengths": (100, 110), "shared": (70,), "past": 30, "group": 1}
    check(attention_calls.attention, torch.float16, **forest, window=90, softcap=2.0)


@pytest.mark.parametrize("name", TILE_SETS)
def test_every_set_of_tiles(monkeypatch, name):
    """The past is long enough for the widest to have a block without a mask."""
    for function in ("attention", "attention_backward"):
        own = partial(getattr(TRITON.kernels, function), tiles=TILE_SETS[name])
        monkeypatch.setattr(TRITON.kernels, function, own)
    check(attention_calls.attention, torch.float16, lengths=(9, 30), shared=(4,), past=131, group=1)


def test_the_tile_for_long_chunks(monkeypatch):
    monkeypatch.setattr(PAGED, "MANY_QUERIES", 0)
    options = {"lengths": (70, 45, 99), "shared_pages": 1, "group": 3, "window": 37}
    check(attention_calls.paged_attention, torch.float16, **options)


@pytest.mark.parametrize("window", [0, 37])
def test_a_context_that_is_split_among_programs(monkeypatch, window):
    monkeypatch.setattr(TRITON.kernels, "paged_attention", partial(PAGED.paged_attention, splits=2))
    options = {"lengths": (99, 35), "shared_pages": 1, "group": 1, "window": window}
    check(attention_calls.paged_attention, torch.float16, **options)


@pytest.mark.parametrize("name", ["forest-window-float32", "past-float32", "forest-bfloat16"])
def test_a_forest_on_the_decode_steps_kernel(name):
    result = run_case(next(x for x in CASES if x.id == f"attention-{name}"), "invariant")
    assert result.passed, result


def test_the_layers_of_a_pass_share_their_lists():
    forest = grow([np.arange(5), np.arange(3)]).forest
    sight = forest.positions, forest.first_query, forest.end_query
    first, again, other = (forest_visits(*sight, 5, False, 2, 2, window) for window in (0, 0, 1))
    assert first is again
    assert first[:, 0].tolist() == [1, 2, 3] != other[:, 0].tolist()


def visited(own, others, window):
    """For each pair of blocks, whether it is masked."""
    rows = enumerate(visits_of(own, others, window).tolist())
    return {(block, x // 2): x % 2 for block, row in rows for x in row[1 : 1 + row[0]]}


def pairs_of_blocks(forest, tokens, block, window):
    """(those that the kernels visit, those in which some query sees some key)."""
    rows, own = torch.arange(tokens)[:, None], forest.positions[-tokens:]
    seen = (forest.first_query <= rows) & (rows < forest.end_query)
    if window:
        seen &= own[:, None] - forest.positions < window
    queries = spans_of(block, own)
    keys = spans_of(block, forest.positions, forest.first_query, forest.end_query)
    found = visited(queries, keys, window)
    assert found == {pair[::-1]: x for pair, x in visited(keys, queries, window).items()}
    for (row, column), masked in found.items():
        part = seen[row * block :, column * block :][:block, :block]
        assert masked != (part.shape[1] == block and bool(part.all()))
    return set(found), set(map(tuple, (seen.nonzero() // block).tolist()))


@pytest.mark.parametrize("seed", range(6))
def test_no_block_that_is_seen_is_skipped(monkeypatch, seed):
    monkeypatch.setattr("fastppo_kernels.visits.SPANS", 4)
    random = np.random.default_rng(seed)
    sequences = [random.integers(2, size=random.integers(1, 9)).repeat(3) for _ in range(6)]
    copies = 1 + seed % 2
    forest, tokens, _ = grow(sequences, 5 * (seed % 3), copies)
    found, needed = pairs_of_blocks(forest, copies * len(tokens), 8, 7 * (seed // 3))
    assert found >= needed


@pytest.mark.parametrize("window", [0, 11])
def test_other_branches_and_keys_behind_the_window_are_skipped(window):
    replies = [np.repeat([prompt, reply], [32, 16]) for prompt in (0, 1) for reply in (2, 3, 4)]
    forest, tokens, _ = grow(replies)
    found, needed = pairs_of_blocks(forest, len(tokens), 8, window)
    assert found == needed


@pytest.fixture
def step():
    """Decodes one token for each of some slots, of which 0 to 2 share two pages."""
    tables = torch.tensor([[0, 1, 2], [0, 1, 3], [0, 1, 4], [5, 6, 7]])
    lengths = torch.tensor([70, 64, 95, 33])
    pages = new_pages(TRITON.kernels, SHAPE, 8, torch.float16, "cpu")
    for stored in pages:
        stored.fill_(torch.nan)
        for table, length in zip(tables, lengths, strict=True):
            at = torch.arange(length)
            stored[table[at // PAGE], :, at % PAGE] = torch.randn(length, 1, 16).half()
    qkv = torch.randn(4, 64).half()

    def run(*slots):
        slots = torch.tensor(slots)
        places = Places(tables, slots, lengths[slots])
        return paged_attention(TRITON.kernels, qkv[slots], places, None, SHAPE, pages)

    run.pages = pages
    return run


def test_a_token_has_the_same_bits_beside_any_neighbours(step):
    alone = torch.cat([step(slot) for slot in range(4)])
    assert alone.isfinite().all()
    for order in ([0, 1, 2, 3], [1, 3, 2, 0]):
        assert torch.equal(step(*order), alone[order])


def test_padding_writes_nothing_and_gives_zeros(step):
    expected = step(0)
    before = [x.clone() for x in step.pages]
    assert torch.equal(step(-1, 0, -1), torch.cat([0 * expected, expected, 0 * expected]))
    assert not step(-1).any()
    assert_close(list(step.pages), before, rtol=0, atol=0, equal_nan=True)


def test_a_shared_page_is_read_once(step, monkeypatch):
    reads, load = [], PAGED.load_heads
    monkeypatch.setattr(PAGED, "load_heads", lambda *args: reads.append(1) or load(*args))
    step(0, 1, 2)
    assert len(reads) == 2 + 3
