"""An SFT, reward or DPO trainer with its rows: what is held out, and the best adapter so far."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fastppo.config.fields import Row
from fastppo.config.options import EVAL_SHARE, RunOptions
from fastppo.errors import InputError, log
from fastppo.files import Files
from fastppo.model.io.saved import ensemble_files, with_notes
from fastppo.run_files import BEST, REFERENCE
from fastppo.runs.checkpoint import State
from fastppo.runs.folder import RunFolder
from fastppo.runs.reporter import Reporter
from fastppo.runs.splitting import FEWEST_ROWS, hold_out_for, split
from fastppo.runs.training import Step, Training
from fastppo.train.monitor.evaluation import PROBED_PROMPTS
from fastppo.train.monitor.probes import show_probes
from fastppo.train.state import restore_weights, weights_of
from fastppo.train.supervised.algorithm import AdapterAlgorithm

_PASSES_FOR_BACKWARD = 2


def prompts_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return [str(row.get("prompt") or row.get("messages") or "") for row in rows]


def hold_out_choices(options: RunOptions, prompts: Sequence[str], given: bool) -> Row:
    """`given` says whether the user has held-out rows of their own."""
    if given and options.hold_out:
        raise InputError("the held-out rows are given apart; drop --hold-out")
    choices = hold_out_for([x or index for index, x in enumerate(prompts)], rows_differ=True)
    return choices | ({"hold_out": 0} if given else {})


@dataclass
class BestSoFar:
    step: int | None = None
    figures: dict[str, float] = field(default_factory=dict)
    at_start: dict[str, float] = field(default_factory=dict)


def _merit(figures: Mapping[str, float]) -> float:
    """A reward's loss also grows with its confidence, so its accuracy chooses."""
    return figures.get("eval/accuracy", -figures["eval/loss"])


class SupervisedTraining(Training):
    learning = True
    stop_cause = None
    collapsed = False

    def __init__(
        self,
        trainer: AdapterAlgorithm[Any],
        items: Sequence[Any],
        held_out: Sequence[Any],
        reporter: Reporter,
    ) -> None:
        self.trainer: AdapterAlgorithm[Any] = trainer
        self.items = items
        self.held_out = held_out
        self.reporter = reporter
        self.label = trainer.command
        self.total = trainer.total_steps(len(items))
        self.several_updates = len(trainer.adapters) > 1
        cost = (trainer.passes_to_measure + _PASSES_FOR_BACKWARD) / trainer.passes_to_measure
        rows_between = len(held_out) / cost / EVAL_SHARE
        self._eval_every = int(rows_between / trainer.config.batch_size) + 1
        self._adapters = {
            f"{BEST}/{x}": trainer.model.adapter(name) for x, name in enumerate(trainer.adapters)
        }
        self._best_weights: State = {}
        self.best = BestSoFar()
        trainer.rewind(self.total)

    @classmethod
    def splitting(
        cls,
        trainer: AdapterAlgorithm[Any],
        encoded: Sequence[Sequence[Any]],
        options: RunOptions,
        reporter: Reporter,
    ) -> "SupervisedTraining":
        """`encoded` has the items to train on, and then any that the user holds out."""

        def key(item: Any) -> tuple[int, ...] | None:
            ids = item.prompt  # a lone token is the start of a text that has no prompt
            return tuple(ids) if len(ids) > 1 and options.hold_out_by == "prompt" else None

        items, held_out = split(encoded[0], options.hold_out, trainer.config.seed, key)
        if held_out := encoded[1] if len(encoded) > 1 else held_out:
            reporter.say(f"Training on {len(items):,}, with {len(held_out):,} held out")
        else:
            reporter.say(
                "Nothing is held out, so nothing judges the run and there is no best/; "
                f"that takes a file of {FEWEST_ROWS} rows, or --hold-out"
            )
        return cls(trainer, items, held_out, reporter)

    def step(self) -> Step:
        return Step(self.trainer.step(self.items))

    def begin(self, folder: RunFolder) -> None:
        if self.trainer.reference:  # so that the run needs no other folder
            folder.write(self.trainer.model.adapter_files(self.trainer.reference), REFERENCE)
        if self.trainer.steps == 0:
            self.best.at_start = self._score()

    def evaluate(self, step: int) -> Row:
        start = self.best.at_start if step == 0 else {}
        figures = {key.replace("/", "/start_", 1): x for key, x in start.items()}
        due = self.trainer.steps % self._eval_every == 0 and self.trainer.steps < self.total
        return figures | (self._score() if due else {})

    def _score(self) -> dict[str, float]:
        if not self.held_out:
            return {}
        figures = self.trainer.measure(self.held_out)
        if self.best.step is None or _merit(figures) >= _merit(self.best.figures):
            self.best.step, self.best.figures = self.trainer.steps, figures
            self._best_weights = self._weights()
        return figures

    def _weights(self) -> State:
        return {name: x.to("cpu", copy=True) for name, x in weights_of(self._adapters).items()}

    def _files(self, **notes: object) -> Files:
        model = self.trainer.model
        each = [with_notes(model.adapter_files(x), **notes) for x in self._adapters.values()]
        return ensemble_files(each) if len(each) > 1 else each[0]

    def snapshot(self) -> Files:
        return self._files(unfinished_at=self.trainer.steps)

    def publish(self, folder: RunFolder) -> None:
        folder.write(self.snapshot())

    def state(self) -> tuple[State, Row]:
        return self._best_weights, asdict(self.best)

    def load(self, tensors: State, values: Row) -> None:
        self._best_weights, self.best = tensors, BestSoFar(**values)

    def judge_anew(self, folder: RunFolder) -> str:
        self.best = BestSoFar()
        return ", so the best is chosen anew"

    def finish(self, folder: RunFolder) -> Row:
        """The last checkpoint precedes this, which a resumed run does again."""
        self.trainer.finish(self.items)
        folder.write(self._files())
        figures = self._score()
        if self.best.step is not None:
            self._write_best(folder)
        if "eval/accuracy" in figures:
            _show_accuracy(figures, self.reporter)
        elif figures:
            self.reporter.say(f"Held-out loss: {figures['eval/loss']:.3f} a token")
        if probes := self.trainer.probe([*self.held_out, *self.items][:PROBED_PROMPTS]):
            show_probes(probes, self.reporter)
        return figures | {f"probe/{x.kind}_preferred": x.preferred for x in probes}

    def _write_best(self, folder: RunFolder) -> None:
        if self.best.step == self.trainer.steps:
            folder.write(self._files(), BEST)
            return
        model, adapters = self.trainer.model, self._adapters.values()
        last, calibrations = self._weights(), [adapter.calibration for adapter in adapters]
        restore_weights(model, self._adapters, self._best_weights)
        self.trainer.finish(self.items)
        folder.write(self._files(), BEST)
        restore_weights(model, self._adapters, last)
        for adapter, calibration in zip(adapters, calibrations, strict=True):
            adapter.calibration = calibration

    def conclusion(self, folder: RunFolder) -> list[str]:
        lines = [f"Wrote {folder.path}"]
        if self.best.step is not None:
            name = "accuracy" if "eval/accuracy" in self.best.figures else "loss"
            lines.append(
                f"The best held-out {name}, {self.best.figures[f'eval/{name}']:.3f}, came after "
                f"{self.best.step} of {self.trainer.steps} updates: {folder.path / BEST}"
            )
        return lines


def _show_accuracy(found: Mapping[str, float], reporter: Reporter) -> None:
    interval = f"{found['eval/accuracy_low']:.1%} to {found['eval/accuracy_high']:.1%}"
    rows = [
        ("accuracy", f"{found['eval/accuracy']:.1%} (95% interval {interval})"),
        ("always the longer reply", f"{found['eval/longer_baseline']:.1%}"),
        ("always the shorter reply", f"{found['eval/shorter_baseline']:.1%}"),
        ("correlation of score with length", f"{found['eval/length_correlation']:+.2f}"),
    ]
    if each := [f"{x:.1%}" for key, x in found.items() if key.startswith("eval/member_")]:
        rows.append(("each member's accuracy", ", ".join(each)))
        rows.append(("the members' disagreement", f"{found['eval/disagreement']:.2f}"))
    reporter.table(f"On {found['eval/pairs']:,} held-out pairs", ("", ""), rows)
    baseline = max(found["eval/longer_baseline"], found["eval/shorter_baseline"])
    if found["eval/accuracy_low"] <= baseline:
        log.warning(
            "the adapter's ranking is not clearly better than choosing by length; "
            "train on more pairs, or for more epochs, before using it"
        )
