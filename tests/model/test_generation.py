import pytest
import tiny
import torch

from fastppo import InputError
from fastppo.model.decoder import Decoder
from fastppo.model.generate.paged import PagedDecoding
from fastppo.model.generate.steps import FusedStep

PAGE_GB = 32 * 2 * (2 * 2 * 12) * 2 / 1e9
"""Of the tiny Llama: two layers, each with two key heads of 12 in float16."""


def recorded(monkeypatch, owner, method, note):
    """What `note` makes of each call's arguments."""
    notes, real = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *x: notes.append(note(*x)) or real(*x))
    return notes


def test_a_reply_does_not_depend_on_its_batch(model):
    prompts, seeds = tiny.random_rows(3, 17, 9, 1), [5, 6, 7, 8]
    together = model.generate(prompts, max_new_tokens=40, seed=seeds)
    apart = model.generate(prompts[::-1], max_new_tokens=40, seed=seeds[::-1], batch_size=1)
    assert together.reply_ids == apart.reply_ids[::-1]
    assert torch.equal(together.logprobs, apart.logprobs.flip(0))


def test_any_end_token_ends_a_reply_and_drops_its_row(model, monkeypatch):
    rows, real = [], FusedStep.__call__
    monkeypatch.setattr(FusedStep, "__call__", lambda *x: rows.append(len(x[1])) or real(*x))
    model.end_tokens = list(range(2, 12))
    out = model.generate(tiny.random_rows(*[4] * 16), max_new_tokens=80, seed=0)
    assert all(out.ended)
    assert len({reply[-1] for reply in out.reply_ids}) > 1
    assert not any(token in model.end_tokens for reply in out.reply_ids for token in reply[:-1])
    assert sum(rows) == sum(len(reply) - 1 for reply in out.reply_ids)


@pytest.mark.parametrize("batch_size", [64, 2, 1])
def test_a_shared_page_is_prefilled_once(model, monkeypatch, batch_size):
    system, first, second = tiny.random_rows(40, 30, 5)
    prompts = [system + first, system + second] * 3
    read = recorded(monkeypatch, FusedStep, "read", lambda _, tokens, *rest: len(tokens))
    model.generate(prompts, max_new_tokens=3, seed=0, batch_size=batch_size)
    # Rows that start later than their twin read its last, unfinished page again.
    again = {64: 0, 2: 6 + 13, 1: 2 * (6 + 13)}[batch_size]
    assert sum(read) == 70 + (45 - 32) + again


def test_a_finished_row_gives_its_place_to_a_waiting_one(model, monkeypatch):
    model.end_tokens = []
    sizes = recorded(monkeypatch, FusedStep, "__call__", lambda _, tokens, *rest: len(tokens))
    limits = [21, 6, 6, 6, 6]
    out = model.generate([[3 + row] for row in range(5)], "policy", limits, batch_size=2)
    assert list(map(len, out.reply_ids)) == limits
    # A row that joins has its first token from its prompt, so it sits one step out.
    assert sizes == [2, 2, 2, 2, 2, 1] * 3 + [2, 2, 1, 1, 1]


def test_rows_wait_for_memory_and_give_the_same_replies(model, monkeypatch):
    prompts, options = tiny.random_rows(5, 20, 31, 32), {"min_new_tokens": 60, "seed": 0}
    expected = model.generate(prompts, "policy", 60, **options)
    releases = recorded(monkeypatch, PagedDecoding, "release", lambda x, row: len(x.cache[0].keys))
    found = model.generate(prompts, "policy", 60, kv_cache_gb=5.5 * PAGE_GB, **options)
    assert set(releases) == {5}
    assert len(releases) > len(prompts)
    assert found.reply_ids == expected.reply_ids
    assert torch.equal(found.logprobs, expected.logprobs)


def test_a_row_that_cannot_fit_is_refused_before_any_work(model, monkeypatch):
    monkeypatch.setattr(Decoder, "append", None)
    with pytest.raises(InputError, match=r"KV cache for 90 tokens.*raise kv_cache_gb"):
        model.generate(tiny.random_rows(3, 80), "policy", 10, kv_cache_gb=2.5 * PAGE_GB)


def test_a_minimum_length_and_rows_past_the_tokenizer(model):
    out = model.generate(tiny.random_rows(*[4] * 30), max_new_tokens=30, min_new_tokens=30, seed=0)
    assert {len(reply) for reply in out.reply_ids} == {30}
    assert max(map(max, out.reply_ids)) == len(tiny.WORDS) - 1 < tiny.VOCAB - 1


def test_a_stop_string_across_tokens_cuts_the_reply(model):
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "seed": 3}
    whole = model.generate(["good"], **options)
    ids = whole.reply_ids[0]
    stop = model.tokenizer.decode(ids[9:11])
    cut = model.generate(["good"], stop=[stop], **options)
    assert (cut.reply_ids, cut.ended, whole.ended) == ([ids[:11]], [True], [False])
    assert torch.equal(cut.logprobs, whole.logprobs[:, :11])


def test_the_start_token_appears_once(model):
    chat = [{"role": "user", "content": "good"}]
    out = model.generate(["good", chat, model.text.render(chat)], max_new_tokens=1)
    assert [ids.count(tiny.START) for ids in out.prompt_ids] == [1, 1, 1]


def test_a_reply_keeps_its_leading_space(model):
    assert model.text.decode_reply([tiny.START, 3], [4, tiny.END]) == " bad"
