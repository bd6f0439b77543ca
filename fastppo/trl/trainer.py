"""What the trainers share. The engine computes and steps; transformers' Trainer keeps the books.

So logs, callbacks, `checkpoint-N` and the Hub are its own code, and behave as scripts expect.
"""

import inspect
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
import transformers
import trl
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl.trainer.base_trainer import _BaseTrainer

from fastppo import ranks
from fastppo.config.fields import Row
from fastppo.errors import InputError, log
from fastppo.files import write_files
from fastppo.model import MultiAdapterModel
from fastppo.model.placement import Base
from fastppo.patches import engine as swap
from fastppo.runs import checkpoint
from fastppo.runs.loop import take_steps
from fastppo.runs.training import Step
from fastppo.train.kernels import kernel_state, restore_kernels
from fastppo.train.update.optimizer import Optimizer
from fastppo.trl.fields import OPTIMIZERS, FieldTable
from fastppo.trl.policy import Policy, load_policy

Metrics = Mapping[str, float]
"""Under TRL's names."""
OPTIMIZER_FILE, STATE_FILE = "fastppo_optimizer.safetensors", "trainer_state.json"
_CALLED = """
    __init__ train evaluate log save_model push_to_hub create_model_card create_scheduler
    add_callback pop_callback remove_callback log_metrics save_metrics save_state
    _save _save_checkpoint _maybe_log_save_evaluate
"""
"""Of TRL's methods, those that a subclass can override to some effect."""


class Gradient(NamedTuple):
    """What is known of an update before it is made. It is the same on every rank."""

    loss: float
    tokens: int
    """Those that are newly seen."""
    metrics: Sequence[Metrics]
    """A log has each name's mean over the rows that have it."""


class Translation(Protocol):
    """One of the engine's algorithms with its data, counted as TRL counts."""

    @property
    def optimizer(self) -> Optimizer:
        """The policy is its first group."""

    @property
    def batches_an_epoch(self) -> int | None:
        """Of `per_device_train_batch_size` rows, on each rank. None for a stream."""

    def backward(self, epoch: int, batches: range) -> Gradient:
        """Leaves this rank's part of the gradient of those batches, one update's, in the policy."""

    def measure(self, dataset: Any) -> tuple[Metrics, int]:
        """(held-out figures with "loss", the number of rows)"""


def update_settings(args: Any) -> Row:
    """For the engine's config. The schedule is transformers' own."""
    return {
        "learning_rate": args.learning_rate or None,
        "optimizer": OPTIMIZERS[args.optim.value],
        "weight_decay": args.weight_decay,
        "adam_betas": (args.adam_beta1, args.adam_beta2),
        "adam_epsilon": args.adam_epsilon,
        "max_grad_norm": max(args.max_grad_norm or 0.0, 0.0),
        "seed": args.seed,
    }


class EngineTrainer(_BaseTrainer):
    """A subclass names TRL's trainer and its config's fields, and gives `_set_up` a translation."""

    _name: ClassVar[str]
    """Such as "GRPO"."""
    field_table: ClassVar[FieldTable]
    model: Policy
    control: Any
    state: Any
    lr_scheduler: Any

    def _checked(self, model: Any, args: Any, optimizers: Sequence[object]) -> Any:
        """TRL's config, or its default. Whatever is refused is refused here, before any loading."""
        original = swap.original(self._name)
        self._paper, self._tag_names = original._paper, [*original._tag_names, "fastppo"]
        own = next(x for x in type(self).__mro__ if x.__module__.startswith("fastppo."))
        for name, _ in inspect.getmembers(original, inspect.isfunction):
            overridden = getattr(type(self), name, None) is not getattr(own, name, None)
            if overridden and name not in _CALLED.split():
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which fastppo's engine never calls; "
                    "use TRL's own trainer"
                )
        if any(x is not None for x in optimizers):
            raise InputError(
                "optimizers cannot be given, since the engine has weights of its own; "
                "set optim and lr_scheduler_type in the config"
            )
        kind = getattr(trl, f"{self._name}Config")
        if args is None:
            named = getattr(model, "name_or_path", model)
            args = kind(
                f"{Path(str(named)).name}-{self._name}", use_cpu=not torch.cuda.is_available()
            )
        if not isinstance(args, kind):
            raise InputError(f"args is a {type(args).__name__}; give a trl.{kind.__name__}")
        self.field_table.check(args, kind)
        if (launched := args.distributed_state.distributed_type.value) in ("DEEPSPEED", "FSDP"):
            raise InputError(f"the launcher asks for {launched}; launch plain ranks instead")
        if args.world_size != ranks.count():
            raise InputError(
                f"{ranks.count()} ranks were started, but the config sees {args.world_size}; "
                "without GPUs, set use_cpu=True"
            )
        return args

    def _set_up(
        self,
        translate: Callable[[MultiAdapterModel], Translation],
        *,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: list[Any] | None,
        quantization_config: Any,
        peft_config: Any,
        base: Base | None,
        with_reference: bool,
    ) -> None:
        """`args` are `_checked`. The engine that `translate` gets has the adapter "policy"."""
        transformers.set_seed(args.seed)
        policy = load_policy(
            model, args, processing_class, quantization_config, peft_config, base, with_reference
        )
        self.translation = translate(policy.engine)
        self._pending: defaultdict[str, list[float]] = defaultdict(list)
        args._n_gpu = min(args._n_gpu, 1)  # a rank has one card
        super().__init__(
            model=policy,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=policy.engine.tokenizer,
            callbacks=callbacks,
        )
        self.optimizer = self.callback_handler.optimizer = self.translation.optimizer.adam
        self.callback_handler.train_dataloader = train_dataset
        swap.built.append(self._name)

    def _tell(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: None = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        if trial is not None:
            raise InputError("fastppo's engine runs no hyperparameter_search; use fastppo's sweeps")
        args = self.args
        folder = self._checkpoint_named(resume_from_checkpoint)
        self._memory_tracker.start()
        self.is_in_train = True
        each = args.gradient_accumulation_steps
        batches = self.translation.batches_an_epoch or args.max_steps * each
        updates = math.ceil(batches / each)
        total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * updates)
        epochs = math.ceil(total / updates)
        first_epoch, done = self._init_training_state(total, updates, epochs, folder, None)
        self._begin(total, folder)
        try:
            for epoch in range(first_epoch, epochs):
                if self.control.should_training_stop:
                    break
                self._epoch(epoch, range(done if epoch == first_epoch else 0, batches, each))
        finally:
            self.model.write_back()
        samples = total * self.get_total_train_batch_size(args)
        return self._finalize_training(None, samples, self._start)

    def _begin(self, total: int, folder: str | None) -> None:
        for group in (self.optimizer.defaults, *self.optimizer.param_groups):
            group["lr"] = self.args.learning_rate
            group.pop("initial_lr", None)
        self.lr_scheduler = None
        self.create_scheduler(total)
        self.callback_handler.lr_scheduler = self.lr_scheduler
        if folder:
            self._resume(Path(folder))
        self._start = time.time()
        self._initial_num_input_tokens_seen = self.state.num_input_tokens_seen
        self._initial_global_step = self._globalstep_last_logged = self.state.global_step
        self._tr_loss = self.model.adapter.head_bias.new_zeros(())
        self._total_loss_scalar = 0.0
        self._last_update: tuple[float | None, float | None] = None, None
        self._tell("on_train_begin")
        self.control.should_training_stop |= self.state.global_step >= total
        if self.args.eval_on_start:
            self._evaluate(None, None, skip_scheduler=True)

    def _epoch(self, epoch: int, starts: range) -> None:
        """`starts` holds the first batch of each update."""
        left = list(reversed(starts))

        def going() -> bool:
            control = self.control
            return bool(left) and not (control.should_epoch_stop or control.should_training_stop)

        def step() -> Step:
            first = left.pop()
            batches = range(first, min(first + starts.step, starts.stop))
            loss = self._update(epoch, batches)
            self.state.global_step += 1
            self.state.epoch = epoch + batches.stop / starts.stop
            self._close("on_step_end", epoch)
            return Step({"loss": loss})

        self._tell("on_epoch_begin")
        take_steps(going, step, None)
        self._close("on_epoch_end", epoch)

    def _update(self, epoch: int, batches: range) -> float:
        optimizer = self.translation.optimizer
        self._tell("on_step_begin")
        start = time.perf_counter()
        gradient = self.translation.backward(epoch, batches)
        for _ in batches[1:]:
            self._tell("on_substep_end")
        norm = optimizer.clip()
        self._tell("on_pre_optimizer_step")
        optimizer.apply()
        self.model.changed()
        self._tell("on_optimizer_step")
        optimizer.zero_grad()
        self._last_update = norm, self._get_learning_rate()
        if self.args.lr_scheduler_type not in ("reduce_lr_on_plateau", "greedy"):
            self.lr_scheduler.step()  # those two follow the evaluations
        self._tr_loss += gradient.loss
        if gradient.tokens:
            self.state.num_input_tokens_seen += gradient.tokens
            self._pending["num_tokens"] = [self.state.num_input_tokens_seen]
        for row in (*gradient.metrics, {"step_time": time.perf_counter() - start}):
            for name, value in row.items():
                self._pending[name].append(value)
        return gradient.loss

    def _close(self, event: str, epoch: int) -> None:
        self._tell(event)
        norm, rate = self._last_update
        self._maybe_log_save_evaluate(
            self._tr_loss, norm, self.model, None, epoch, None, self._start, learning_rate=rate
        )

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if logs.keys() & {"loss", "train_loss"}:
            for name, values in self._pending.items():
                known = [x for x in values if not math.isnan(x)]
                logs[name] = fmean(known) if known else None
            self._pending.clear()
        super().log(logs, start_time)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The data set itself: the engine forms its own batches."""
        if isinstance(eval_dataset, str):
            return self.eval_dataset[eval_dataset]
        if eval_dataset is None and self.eval_dataset is None:
            raise InputError("there is nothing to evaluate on; give an eval_dataset")
        return self.eval_dataset if eval_dataset is None else eval_dataset

    def evaluation_loop(
        self, dataloader: Any, *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        found, rows = self.translation.measure(dataloader)
        found = {**found, "num_tokens": self.state.num_input_tokens_seen}
        metrics = {
            f"{metric_key_prefix}_{x}": None if math.isnan(y) else y for x, y in found.items()
        }
        return EvalLoopOutput(None, None, metrics, rows)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset

    def _checkpoint_named(self, given: str | Path | bool | None) -> str | None:
        if given is True:
            # The state is written last, so a folder without it was cut short.
            whole = (
                x.parent for x in Path(self.args.output_dir).glob(f"checkpoint-*/{STATE_FILE}")
            )
            steps = {int(step): x for x in whole if (step := x.name.partition("-")[2]).isdecimal()}
            if not steps:
                raise InputError(f"{self.args.output_dir} has no checkpoint to resume from")
            return str(steps[max(steps)])
        if given and not Path(given, STATE_FILE).is_file():
            raise InputError(f"{given} has no {STATE_FILE}; name a folder checkpoint-N")
        return str(given) if given else None

    def _resume(self, folder: Path) -> None:
        if (folder / "optimizer.pt").exists() and not (folder / OPTIMIZER_FILE).exists():
            raise InputError(
                f"{folder} was written by TRL's own trainer, whose optimiser fastppo does not "
                "unpickle; resume it there, or load its weights as the model of a new run"
            )
        self.model.restore(folder)
        if not (folder / OPTIMIZER_FILE).exists():
            log.warning("%s holds only weights, so Adam and the schedule start afresh", folder)
            return
        stored = checkpoint.read(folder / OPTIMIZER_FILE)
        restore_kernels(self.model.engine, stored.get("kernels", {}))
        self.lr_scheduler.load_state_dict(stored["schedule"])
        for group, rate in zip(self.optimizer.param_groups, stored["rates"], strict=True):
            group["lr"] = rate
        self.translation.optimizer.load({x: y for x, y in stored.items() if x[0].isdecimal()})

    def _save_checkpoint(self, model: Policy, trial: None) -> None:
        self.create_model_card(Path(self.args.hub_model_id or self.args.output_dir).name)
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:
            state = self.translation.optimizer.state() | kernel_state(self.model.engine)
            rates = [group["lr"] for group in self.optimizer.param_groups]
            whole = {**state, "schedule": self.lr_scheduler.state_dict(), "rates": rates}
            write_files(Path(output_dir), {OPTIMIZER_FILE: checkpoint.encode(whole)})

    def _save(self, output_dir: str | None = None, state_dict: None = None) -> None:
        if self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir)

    def _load_best_model(self) -> None:
        ranks.gather(None)  # the first rank may still be writing it
        self.model.restore(Path(self.state.best_model_checkpoint))
        self.model.write_back()

    def _save_rng_state(self, output_dir: str) -> None:
        """Every draw follows from the seed and the step."""

    def _save_scaler(self, output_dir: str) -> None:
        """The engine's loss scale is constant."""

    def _move_model_to_device(self, model: Policy, device: object) -> None:
        """It was loaded there."""

    def _send_telemetry(self) -> None:
        """None is sent."""
