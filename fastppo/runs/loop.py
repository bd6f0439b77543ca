"""The one loop: it steps any trainer, and saves, evaluates, tracks and stops it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastppo.config.fields import Row
from fastppo.config.options import RunOptions
from fastppo.errors import check_type, log
from fastppo.run_files import BEST, METRICS
from fastppo.runs.folder import RunFolder
from fastppo.runs.reporter import Reporter
from fastppo.runs.resuming import Change
from fastppo.runs.saving import Checkpointer
from fastppo.runs.stopping import StopSignals
from fastppo.runs.tracking import Track, tracked
from fastppo.runs.training import Step, Training

OnStep = Callable[..., object]
"""Gets a step's metrics and its details. Returning True ends the training there."""


def take_steps(
    going: Callable[[], bool], step: Callable[[], Step], on_step: OnStep | None
) -> list[dict[str, float]]:
    check_type("on_step", on_step, Callable | None, "a function; give a folder as out=")
    history = []
    while going():
        metrics, details, _ = step()
        history.append(metrics)
        if on_step and on_step(metrics, *details) is True:
            break
    return history


class Run:
    """A training in its folder. `run` takes it whole; a sweep calls the parts, for each in turn."""

    def __init__(
        self,
        training: Training,
        folder: RunFolder,
        record: Row,
        options: RunOptions,
        reporter: Reporter,
        resume: bool = False,
    ) -> None:
        """With `resume` it goes back to the checkpoint, if there is one. Nothing is written yet."""
        self.training = training
        self.trainer = training.trainer
        self.folder = folder
        self.record = record
        self.options = options
        self.reporter = reporter
        self.checkpoints = Checkpointer(training, folder, record)
        self._track: Track = lambda row: None
        if resume:
            self._resume()

    def _resume(self) -> None:
        if not (stored := self.checkpoints.read()):
            self.reporter.say(f"{self.folder.path} has no checkpoint, so the run starts at step 0")
            return
        best = {name: stored.pop(name) for name in list(stored) if name.startswith(BEST)}
        self.trainer.load_state_dict(stored)
        self.training.load(best, stored["run"])
        step = self.trainer.steps
        self.reporter.say(f"Resuming after step {step}")
        if step >= self.training.total:
            log.warning(
                "the run has made %d steps already; raise --steps or --epochs to go on", step
            )

        before, now = stored.get("record", {}).get("judges", {}), self.record.get("judges", {})
        if changed := [name for name in now if before.get(name, now[name]) != now[name]]:
            self.record["changes"] += [
                Change(step, x, before[x], now[x])._asdict() for x in changed
            ]
            flag, outcome = changed[0].replace("_", "-"), self.training.judge_anew(self.folder)
            log.warning("the content of --%s has changed since step %d%s", flag, step, outcome)

    def run(self, on_step: OnStep | None = None) -> list[dict[str, float]]:
        """Returns the metrics of the steps that it took."""
        training = self.training
        with self.opened():
            with StopSignals() as signals, self.checkpoints.rescuing():
                self.begin()
                with self.reporter.progress(
                    training.label, training.total, self.trainer.steps
                ) as bar:

                    def step() -> Step:
                        signals.check()
                        taken = self.step()
                        bar(taken.metrics)
                        return taken

                    history = take_steps(self.going, step, on_step)
                self.checkpoints.save()
            self.finish()
        for line in training.conclusion(self.folder):
            self.reporter.say(line)
        return history

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Cuts the logs back to the checkpoint, and starts the trackers."""
        done = self.trainer.steps
        logged = done - 1 if self.checkpoints.unlogged else done

        def keep(name: str, row: Row) -> bool:
            if name != METRICS:
                return row["step"] < done
            return row["step"] < logged and "time/step" in row  # `finish` writes its row again

        self.folder.open(self.record, keep)
        with tracked(self.options.track, self.folder.path, self.record, done) as self._track:
            self.checkpoints.mark()
            yield

    def begin(self) -> None:
        self.training.begin(self.folder)
        self._evaluate()

    def going(self) -> bool:
        return self.trainer.steps < self.training.total and not self.training.stop_cause

    def step(self) -> Step:
        taken = self.training.step()
        for name, rows in taken.logs.items():
            self.folder.append(name, rows)
        self.checkpoints.mark()
        self.checkpoints.unlogged = taken.metrics
        taken = taken._replace(metrics=self._evaluate())
        if self.trainer.steps % self.options.save_every == 0 and self.going():
            self.checkpoints.save()
        return taken

    def _evaluate(self) -> Row:
        """Completes the last step's metrics, and logs them. A failure here loses no step."""
        if (row := self.checkpoints.unlogged) is None:
            return {}
        row = row | self.training.evaluate(row["step"])
        done = self.trainer.steps
        if done % self.options.save_every == 0 and not self.training.collapsed:
            self.folder.keep(done, self.training.snapshot(), self.options.keep_last)
        self.folder.append(METRICS, [row])
        self.checkpoints.unlogged = None
        self._track(row)
        return row

    def finish(self) -> None:
        """After the last checkpoint."""
        if cause := self.training.stop_cause:
            log.warning("stopping after step %d: %s", self.trainer.steps, cause)
            self.folder.end(self.trainer.steps, cause, collapsed=self.training.collapsed)
        if figures := self.training.finish(self.folder):
            row = {"step": self.trainer.steps - 1} | figures
            self.folder.append(METRICS, [row])
            self._track(row)
