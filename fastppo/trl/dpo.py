"""TRL's DPOTrainer. TRL tokenises the pairs and transformers deals them out, as scripts expect."""

import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import transformers
from torch import Tensor

from fastppo import ranks
from fastppo.config.training import DPOConfig
from fastppo.errors import InputError, check_type
from fastppo.model import MultiAdapterModel
from fastppo.model.blocks.batch import to_device
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.placement import Base
from fastppo.model.prefix import Prefix
from fastppo.patches import engine as swap
from fastppo.text.examples import PreferencePair
from fastppo.train.batching.passes import MicroBatch, Plan
from fastppo.train.batching.sizing import accumulate_within_memory
from fastppo.train.supervised.dpo import DPOAlgorithm, preference_loss, reply_logprobs
from fastppo.train.update.optimizer import Optimizer
from fastppo.trl.fields import EVERY_TRAINER, FieldTable, Only
from fastppo.trl.policy import from_loaded
from fastppo.trl.trainer import EngineTrainer, Gradient, Metrics, Translation, update_settings

_COLUMNS = ["prompt_ids", "chosen_ids", "rejected_ids"]
Pairs = list[PreferencePair]


def _check_dataset(name: str, dataset: Any) -> None:
    check_type(name, dataset, datasets.Dataset | datasets.IterableDataset, "a Dataset")
    first: dict[str, Any] = next(iter(dataset), {})
    if not {"chosen", "rejected"} <= first.keys():
        raise InputError(f"{name} needs rows with 'chosen' and 'rejected', but has {list(first)}")
    if {"image", "images"} & first.keys():
        raise InputError(f"{name} has images, and fastppo's engine reads only text")


class _AgainstAnotherModel(DPOAlgorithm):
    def __init__(self, model: MultiAdapterModel, config: DPOConfig, ref_model: Any) -> None:
        super().__init__(model, config)
        base, device = model.placement.base, str(model.device)
        self.other = from_loaded(ref_model, base, device, model.tokenizer)

    def compared(self, pairs: Sequence[PreferencePair], prefix: Prefix | None) -> Tensor:
        theirs = reply_logprobs(self.other, [REFERENCE], pairs)
        recompute = self.config.gradient_checkpointing
        ours = reply_logprobs(self.model, self.adapters, pairs, prefix, recompute)
        return torch.cat([ours, theirs])


class Preferences(Translation):
    def __init__(
        self, algorithm: DPOAlgorithm, dataset: Any, new_loader: Callable[[], Any], args: Any
    ) -> None:
        """`new_loader` gives this rank's batches of `self.dataset`."""
        self.algorithm, self.args, self._new_loader = algorithm, args, new_loader
        self.dataset = self._tokenised(dataset, "train")
        if isinstance(self.dataset, Sized):
            self._check(self.dataset)
        self._batches: Iterator[Any] = iter(())
        self._next = -1, 0
        """The epoch and the number of the batch that those go on with."""

    @property
    def optimizer(self) -> Optimizer:
        return self.algorithm.optimizer

    @property
    def batches_an_epoch(self) -> int | None:
        if not isinstance(self.dataset, Sized):
            return None
        if not (count := len(self._new_loader())):
            raise InputError("train_dataset fills no batch; turn dataloader_drop_last off")
        return count

    def _tokenised(self, dataset: Any, name: str) -> Any:
        tokenizer = self.algorithm.model.tokenizer
        prepare = swap.original("DPO")._prepare_dataset
        its_trainer = SimpleNamespace(_tokenizer=tokenizer)
        return prepare(its_trainer, dataset, tokenizer, self.args, name).select_columns(_COLUMNS)

    def _check(self, rows: Any) -> None:
        if not len(rows):
            raise InputError("no prompt leaves room for a reply; raise max_length")
        context = self.algorithm.model.context
        if (self.args.max_length or context + 1) > context:
            longest = max(len(x.prompt) + len(max(x[1:], key=len)) for x in self._pairs(rows))
            if longest > context:
                raise InputError(
                    f"a pair has {longest} tokens, but the model has a context of {context}; "
                    "set max_length to that or less"
                )

    def _pairs(self, rows: Any) -> Pairs:
        pairs = []
        for prompt, *replies in ([row[name] for name in _COLUMNS] for row in rows):
            room = self.args.max_length and self.args.max_length - len(prompt)
            pairs.append(PreferencePair(prompt, *(reply[:room] for reply in replies)))
        return pairs

    def _from_epoch(self, first: int) -> Iterator[Any]:
        """A stream starts again when it ends."""
        loader = self._new_loader()
        for epoch in itertools.count(first):
            loader.set_epoch(epoch)
            batches = iter(loader)
            if (batch := next(batches, None)) is None:
                raise InputError("train_dataset fills no batch; add pairs, or raise max_length")
            yield batch
            yield from batches

    def _micro_batches(self, epoch: int, batches: range) -> list[Pairs]:
        """Each with the pairs of all ranks, which have equally many."""
        if self._next != (epoch, batches.start):
            self._batches = itertools.islice(self._from_epoch(epoch), batches.start, None)
        self._next = epoch, batches.stop
        own = [self._pairs(next(self._batches)) for _ in batches]
        return [list(itertools.chain(*x)) for x in zip(*ranks.gather(own), strict=True)]

    def _losses(self, pairs: Pairs, compared: Tensor) -> Tensor:
        configs = [replace(self.algorithm.config, loss=x) for x in self.args.loss_type]
        each = [preference_loss(compared[0] - compared[1], pairs, x) for x in configs]
        weights = self.args.loss_weights or [1] * len(each)
        return torch.stack([x * y for x, y in zip(each, weights, strict=True)]).sum(0)

    def _figures(self, pairs: Pairs, compared: Tensor) -> dict[str, float]:
        logp, ref_logp = compared
        chosen, rejected = (self.args.beta * (logp - ref_logp)).unbind(1)
        each = {
            "loss": self._losses(pairs, compared),
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": (chosen > rejected).float(),
            "rewards/margins": chosen - rejected,
            "logps/chosen": logp[:, 0],
            "logps/rejected": logp[:, 1],
        }
        return {name: x.mean().item() for name, x in each.items()}

    def backward(self, epoch: int, batches: range) -> Gradient:
        """The loss is the mean of the micro-batches' means, whatever the engine's passes are."""
        algorithm, device = self.algorithm, self.algorithm.model.device
        micros = self._micro_batches(epoch, batches)
        pairs = list(itertools.chain(*micros))
        shares = torch.tensor([1 / (len(x) * len(micros)) for x in micros for _ in x])

        def loss_of(micro: MicroBatch) -> tuple[Tensor, tuple[list[int], Tensor]]:
            some = [pairs[row] for row in micro.rows]
            compared = algorithm.compared(some, micro.prefix)
            loss = self._losses(some, compared) @ to_device(shares[micro.rows], device)
            return loss, (micro.rows, compared.detach())

        plan_for = partial(Plan, model=algorithm.model, loads=list(map(algorithm.load, pairs)))
        seen = torch.zeros(2, len(pairs), 2)
        for rows, compared in accumulate_within_memory(algorithm, plan_for, loss_of):
            seen[:, rows] = compared.cpu()
        ranks.add_up([seen])
        figures = list(map(self._figures, micros, seen.split(list(map(len, micros)), 1)))
        loss = sum(x.pop("loss") for x in figures) / len(figures)
        return Gradient(loss, sum(map(algorithm.size, pairs)), figures)

    def measure(self, dataset: Any) -> tuple[Metrics, int]:
        _check_dataset("eval_dataset", dataset)
        self._check(rows := list(self._tokenised(dataset, "eval")))
        pairs = self._pairs(rows)
        return self._figures(pairs, self.algorithm.logprobs(pairs)), len(pairs)


class DPOTrainer(EngineTrainer):
    """trl.DPOTrainer on this engine. `base` is how the frozen weights are stored."""

    _name = "DPO"
    translation: Preferences
    field_table = EVERY_TRAINER.joined(
        FieldTable(
            honoured="beta loss_weights max_length dataset_num_proc",
            without_effect="""
                padding_free pad_token precompute_ref_log_probs precompute_ref_batch_size
                activation_offloading label_smoothing discopop_tau f_alpha_divergence_coef
            """,
            limited={
                "loss_type": Only(
                    "use 'sigmoid' or 'ipo'", lambda x: x and {*x} <= {"sigmoid", "ipo"}
                ),
                "truncation_mode": Only.among("keep_start"),
                "train_sampling_strategy": Only.among("random", "sequential"),
                "f_divergence_type": Only.among("reverse_kl"),
                "ld_alpha": Only.among(None, 1.0),
                "use_weighting": Only("turn it off"),
            },
        )
    )

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: Sequence[object] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        base: Base | None = None,
    ) -> None:
        args = self._checked(model, args, optimizers)
        for name, given in (("data_collator", data_collator), ("compute_metrics", compute_metrics)):
            if given is not None:
                raise InputError(
                    f"fastppo's engine has no padded batches and no logits for {name}; "
                    "drop it, or use TRL's own trainer"
                )
        check_type("ref_model", ref_model, transformers.PreTrainedModel | None, "a loaded model")
        _check_dataset("train_dataset", train_dataset)
        for held_out in eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]:
            if held_out is not None:
                _check_dataset("eval_dataset", held_out)
        if not isinstance(train_dataset, Sized):
            if args.max_steps <= 0:
                raise InputError("train_dataset is a stream, which has no length; set max_steps")
            args.accelerator_config.dispatch_batches = False  # its batches are no tensors
        longest = max(args.max_length or 0, DPOConfig.max_length)  # a GPU's passes are sized by it
        config = DPOConfig(beta=args.beta, max_length=longest, **update_settings(args))

        def translate(engine: MultiAdapterModel) -> Preferences:
            if ref_model is None:
                algorithm = DPOAlgorithm(engine, config)
            else:
                algorithm = _AgainstAnotherModel(engine, config, ref_model)
            return Preferences(algorithm, train_dataset, self.get_train_dataloader, args)

        self._set_up(
            translate,
            model=model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            quantization_config=quantization_config,
            peft_config=peft_config,
            base=base,
            with_reference=ref_model is None,
        )
        self.train_dataset, self.data_collator = self.translation.dataset, list
        self._signature_columns = _COLUMNS
