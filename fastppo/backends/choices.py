"""Which kernel a card uses: the fastest of those that it has seen to be right.

A question is an op, or for the linear and attention, a layer's shape and a phase. Its candidates
are tried when it is first asked, by `fastppo.check.trials`.
"""

import datetime
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import torch

from fastppo import ranks
from fastppo.backends.candidates import SHAPED, Question, candidates
from fastppo.backends.native import KernelSet
from fastppo.backends.verdicts import Verdict, Verdicts
from fastppo.errors import BackendError, first_line, log, warn_once

MARGIN = 0.9
"""A later candidate must take less than this share of the time, so that noise decides little."""
_ENDED = "the process ended while it was tried"


def _ended_twice() -> str:
    return f"{_ENDED}, twice on {datetime.date.today()}; it is tried again on another day"


def _stands(verdict: Verdict | None) -> bool:
    """A process may be killed for any reason, so an end bans a kernel only if it recurs."""
    ended = isinstance(verdict, str) and verdict.startswith(_ENDED)
    return verdict == _ended_twice() if ended else verdict is not None


def family(candidate: str) -> str:
    """Its backend: a candidate's name may go on with a tile's."""
    return candidate.partition("/")[0]


def ranking(verdicts: Mapping[str, Verdict]) -> list[str]:
    """The candidates that are right: the choice, then the others in their order."""
    times = {name: x for name, x in verdicts.items() if not isinstance(x, str)}
    best = next(iter(times), "")
    for name, seconds in times.items():
        best = name if seconds < MARGIN * times[best] else best
    return sorted(times, key=lambda name: name != best)


class Choices:
    """Of one device."""

    trial: ClassVar[Callable[[Question, str, KernelSet, torch.device], Verdict]]
    """Set by the package, since it runs the ops, which lie above."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.verdicts = Verdicts(device)
        self.changes = 0
        """Counts the times that a choice in use may have changed."""
        self._right: dict[Question, dict[str, KernelSet]] = {}
        self._pinned: dict[str, str] = {}
        self._said: set[tuple[str, str]] = set()

    def right(self, question: Question) -> dict[str, KernelSet]:
        """The candidates that passed, the chosen one first."""
        if question not in self._right:
            self._right[question] = self._settle(question)
            self._apply_pin(question)
        if not self._right[question]:
            faults = self.verdicts.found[str(question)]
            raise BackendError(f"no kernel for {question} works on {self.device}: {faults}")
        return self._right[question]

    def best(self, question: Question) -> tuple[str, KernelSet]:
        return next(iter(self.right(question).items()))

    def drop(self, question: Question, name: str, error: Exception) -> None:
        """For a candidate that passed its trial, and then did not start on other arguments."""
        self._say(question, name, f"raised {type(error).__name__}: {first_line(error)}")
        del self._right[question][name]
        self.changes += 1

    def made(self) -> dict[str, str]:
        """Each question's choice, for a checkpoint."""
        return self._pinned | {str(x): next(iter(y)) for x, y in self._right.items() if y}

    def pin(self, earlier: Mapping[str, str]) -> None:
        """Takes these choices whatever their times, if they are right on this card."""
        self._pinned |= earlier
        for question in self._right:
            self._apply_pin(question)

    def agree(self) -> None:
        """Every rank must call this. All take the first one's best that is right on each."""
        everyone = ranks.gather({str(x): list(names) for x, names in self._right.items()})
        shared = {
            question: [x for x in names if all(x in own.get(question, names) for own in everyone)]
            for question, names in everyone[0].items()
        }
        self.pin({question: names[0] for question, names in shared.items() if names})

    def _apply_pin(self, question: Question) -> None:
        right, name = self._right[question], self._pinned.get(str(question))
        if name is None or name == next(iter(right), None):
            return
        if name in right:
            self._right[question] = {name: right[name]} | right
            self.changes += 1
        else:
            warn_once(f"the run used {family(name)} for {question.op}, which cannot serve here")

    def _settle(self, question: Question) -> dict[str, KernelSet]:
        trusted = self.right(Question(question.op)) if question.shape else {}
        offered = candidates(question, self.device, trusted)
        with self.verdicts.alone():
            known = self.verdicts.found.setdefault(str(question), {})
            verdicts = {
                name: known[name]
                if _stands(known.get(name))
                else self._try(question, name, kernels)
                for name, kernels in offered.items()
            }
        order = ranking(verdicts)
        for name, verdict in verdicts.items():
            if isinstance(verdict, str):
                self._say(question, name, verdict)
        first = next((name for name in verdicts if name in order), None)
        if first and family(first) != family(order[0]):
            ratio = float(verdicts[first]) / max(float(verdicts[order[0]]), 1e-9)
            self._say(question, first, f"it takes {ratio:.2g} times as long as {order[0]}")
        return {name: offered[name] for name in order}

    def _try(self, question: Question, name: str, kernels: KernelSet) -> Verdict:
        """The file blames the candidate until it has come back, in case it never does."""
        known = self.verdicts.found[str(question)]
        warn_once(f"checking and timing the kernels on this card, once: see {self.verdicts.path}")
        self._wait()  # an earlier fault is not this candidate's
        known[name] = _ended_twice() if known.get(name) == _ENDED else _ENDED
        self.verdicts.save()
        verdict: Verdict
        try:
            # A new thread has none of the caller's modes: autocast, no_grad, checkpointing.
            with ThreadPoolExecutor(1) as pool:
                verdict = pool.submit(Choices.trial, question, name, kernels, self.device).result()
            known[name] = verdict
        except torch.OutOfMemoryError:
            verdict = "there was no memory to try it"
            del known[name]
        except Exception as error:
            verdict = known[name] = f"raised {type(error).__name__}: {first_line(error)}"
        except KeyboardInterrupt:
            del known[name]
            raise
        finally:
            self.verdicts.save()
        try:
            self._wait()
        except RuntimeError as error:
            known[name] = f"it broke the CUDA context ({first_line(error)})"
            self.verdicts.save()
            raise BackendError(
                f"{name} for {question}: {known[name]}; start again, and it will be passed over"
            ) from error
        return verdict

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _say(self, question: Question, name: str, why: str) -> None:
        """Once for an op and a backend, whatever the number of shapes and tiles."""
        if (question.op, family(name)) not in self._said:
            self._said.add((question.op, family(name)))
            more = "; `fastppo info` lists every shape" if question.op in SHAPED else ""
            log.warning(f"passing over {name} for {question}: {why}{more}")


@functools.cache
def choices_on(device: torch.device) -> Choices:
    return Choices(device)


def choices_table(device: torch.device) -> list[tuple[str, str, str]]:
    """(question, choice, each candidate's verdict), for all that this card has tried so far."""
    verdicts = choices_on(device).verdicts
    verdicts.load()

    def shown(verdict: Verdict) -> str:
        return verdict if isinstance(verdict, str) else f"{verdict * 1e6:,.0f} us" * bool(verdict)

    return [
        (
            question,
            next(iter(ranking(row)), "none"),
            "; ".join(f"{name}: {shown(x) or 'right'}" for name, x in row.items()),
        )
        for question, row in sorted(verdicts.found.items())
    ]
