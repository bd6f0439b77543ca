"""What is done with verdicts, which a script hands out here. test_choosing.py has real ones."""

import datetime
import json
from types import SimpleNamespace

import pytest
import torch

from fastppo import BackendError, ranks
from fastppo.backends import choices, verdicts
from fastppo.backends.candidates import Question, size_class
from fastppo.backends.choices import Choices, choices_table
from fastppo.backends.chosen import ChosenKernels
from fastppo.backends.native import NativeWeight

CPU, NORM = torch.device("cpu"), Question("norm")


@pytest.fixture
def card(monkeypatch, tmp_path):
    """`outcomes` is each candidate's seconds, fault or exception; `tried` lists the trials."""
    card = SimpleNamespace(outcomes={"cuda": 1.0, "triton": 2.0, "reference": 3.0}, tried=[])
    card.kernels = dict.fromkeys(card.outcomes)

    def trial(question, name, kernels, device):
        card.tried.append(name)
        if isinstance(outcome := card.outcomes[name], BaseException):
            raise outcome
        return outcome

    monkeypatch.setenv("FASTPPO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(verdicts, "stamp", lambda device: {"code": "one"})
    monkeypatch.setattr(Choices, "trial", trial)
    monkeypatch.setattr(choices, "candidates", lambda *_: card.kernels)
    yield card
    choices.choices_on.cache_clear()


def start():
    """What a new process chooses."""
    return Choices(CPU).best(NORM)[0]


def passed_over(caplog):
    return [x for x in caplog.messages if x.startswith("passing over")]


@pytest.mark.parametrize(
    ("outcome", "chosen", "said"),
    [
        (2.1, "cuda", None),
        (5.0, "triton", "it takes 2.5 times as long as triton"),
        ("it is off", "triton", "it is off"),
        (RuntimeError("ptxas failed\nat length"), "triton", "raised RuntimeError: ptxas failed"),
    ],
)
def test_the_choice_is_made_once_and_said_at_each_start(card, caplog, outcome, chosen, said):
    card.outcomes["cuda"] = outcome
    assert [start(), start()] == [chosen] * 2
    assert card.tried == list(card.outcomes)
    assert passed_over(caplog) == [f"passing over cuda for norm: {said}"] * 2 * bool(said)
    ((question, choice, tried),) = choices_table(CPU)
    assert (question, choice, "triton: 2,000,000 us" in tried) == ("norm", chosen, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace("1.0", "null"),
        lambda text: text.replace('"one"', '"older"'),
        lambda text: json.dumps(json.loads(text) | {"verdicts": {"norm": 3}}),
    ],
)
def test_a_damaged_or_stale_file_is_rebuilt(card, caplog, damage):
    start()
    path = Choices(CPU).verdicts.path
    good = path.read_text()
    path.write_text(damage(good))
    assert (start(), len(card.tried), path.read_text()) == ("cuda", 6, good)
    assert sum("is not used" in x for x in caplog.messages) == 1


def test_other_code_is_tried_anew(card, monkeypatch):
    start()
    card.outcomes["cuda"] = "it is off"
    monkeypatch.setattr(verdicts, "stamp", lambda device: {"code": "two"})
    assert start() == "triton"


def test_a_cache_that_cannot_be_written_is_said(card, caplog, tmp_path):
    (tmp_path / "cache").touch()
    assert start() == "cuda"
    assert sum("set FASTPPO_CACHE" in x for x in caplog.messages) == 1


@pytest.mark.parametrize(
    ("end", "times", "then"),
    [(SystemExit(), 1, "cuda"), (SystemExit(), 2, "triton"), (KeyboardInterrupt(), 2, "cuda")],
    ids=repr,
)
def test_only_a_kernel_that_ends_the_process_twice_is_blamed_and_only_for_that_day(
    card, end, times, then
):
    card.outcomes["cuda"] = end
    for _ in range(times):
        with pytest.raises(type(end)):
            start()
    card.outcomes["cuda"] = 1.0
    assert start() == then
    path = Choices(CPU).verdicts.path
    path.write_text(path.read_text().replace(str(datetime.date.today()), "2020-02-02"))
    assert start() == "cuda"


def test_a_lack_of_memory_is_not_remembered(card):
    card.outcomes["cuda"] = torch.OutOfMemoryError()
    assert start() == "triton"
    card.outcomes["cuda"] = 1.0
    assert start() == "cuda"


def test_after_a_poisoned_context_the_next_start_avoids_the_kernel(card, monkeypatch):
    def wait(self):
        if card.tried == ["cuda"] and not start.restarted:
            raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(Choices, "_wait", wait)
    start.restarted = False
    with pytest.raises(BackendError, match=r"cuda for norm.*illegal memory.*start again"):
        start()
    start.restarted = True
    assert (start(), card.tried) == ("triton", ["cuda", "triton", "reference"])


def test_with_nothing_right_it_raises(card):
    card.outcomes = dict.fromkeys(card.outcomes, "it is off")
    with pytest.raises(BackendError, match="no kernel for norm works"):
        start()


def test_an_earlier_choice_stands_unless_it_is_wrong_here(card, caplog):
    card.outcomes["reference"] = "it is off"
    for earlier, expected in (("triton", "triton"), ("reference", "cuda")):
        resumed = Choices(CPU)
        resumed.pin({"norm": earlier})
        assert (resumed.best(NORM)[0], resumed.made()) == (expected, {"norm": expected})
    assert sum("the run used reference" in x for x in caplog.messages) == 1


def test_ranks_take_the_first_ones_best_that_is_right_on_all(card, monkeypatch):
    own = Choices(CPU)
    own.best(NORM)
    first, third = {"norm": ["reference", "triton", "cuda"]}, {"norm": ["cuda", "triton"]}
    monkeypatch.setattr(ranks, "gather", lambda value: [first, value, third])
    own.agree()
    assert own.best(NORM)[0] == "triton"


def test_a_product_that_fails_later_goes_to_the_next(card, caplog):
    def refuse(*args):
        raise RuntimeError("out of resources")

    working = SimpleNamespace(linear=lambda *args: args[-1].fill_(7))
    card.kernels = {"cuda": SimpleNamespace(linear=refuse), "triton": working}
    kernels, x = ChosenKernels(None, Choices(CPU)), torch.zeros(2, 2)
    for rows in (1, 2):
        y = torch.zeros(rows, 2)
        kernels.linear(x[:rows], NativeWeight(x, None, 2, 2), False, False, None, None, [], y)
        assert (y == 7).all()
    assert len(passed_over(caplog)) == 1
    assert len(card.tried) == 4  # the op and one shape, whatever the rows


def test_sizes_that_are_alike_share_a_class():
    sizes = 4096, 6144, 14336, 128256, 50257, 50304
    assert list(map(size_class, sizes)) == [4096, 6144, 14336, 131072, 57343, 57344]
