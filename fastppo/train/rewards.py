"""Where scores come from: reward adapters, classifiers and Python functions, with weights."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from fastppo.errors import InputError, TrainingError, first_line, warn_once
from fastppo.model import MultiAdapterModel, pretrained
from fastppo.model.placement import resolve_device

RewardFunction = Callable[..., Any]
Source = str | RewardFunction
"""The name of a reward adapter, or a function of (prompts, replies)."""
Reward = Source | Sequence[tuple[Source, float]]


class ClassifierReward:
    """One label's logit from a Hugging Face classifier, which reads prompt plus reply as text."""

    def __init__(
        self,
        name: str,
        label: str | None = None,
        *,
        device: torch.device | str | None = None,
        batch_size: int = 32,
    ) -> None:
        kind = transformers.AutoModelForSequenceClassification
        with pretrained.loading(name):
            config = pretrained.load_config(name)
            if not any("SequenceClassification" in x for x in config.architectures or ()):
                raise InputError(f"{name} is not a sequence classifier; choose one that is trained")
            self.label = _label_index(config, name, label)
            pretrained.weight_files(name)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, truncation_side="left"
            )
            self.model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        self.model.to(resolve_device(device)).eval()
        for weight in self.model.parameters():
            if weight.is_cpu:  # a mapped file is read as new tokens come, so memory would creep up
                weight.data = weight.data.clone()
        self.name = name
        # Without a padding token, rows cannot share a batch.
        padded = self.tokenizer.pad_token_id is not None and config.pad_token_id is not None
        self.batch_size = batch_size if padded else 1
        positions = getattr(config, "max_position_embeddings", None) or 10**6
        self.max_length = min(self.tokenizer.model_max_length, positions)

    @torch.no_grad()
    def logits(self, texts: Sequence[str]) -> Tensor:
        """[texts, labels]. Texts of like length are batched together."""
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        parts = []
        for start in range(0, len(texts), self.batch_size):
            inputs = self.tokenizer(
                [texts[i] for i in order[start : start + self.batch_size]],
                padding=self.batch_size > 1,
                truncation=True,
                max_length=self.max_length,
                return_tensors="pt",
            )
            if inputs["input_ids"].shape[1] == self.max_length:
                warn_once(
                    f"{self.name} reads only the last {self.max_length} tokens of a long text"
                )
            parts.append(self.model(**inputs.to(self.model.device)).logits.float().cpu())
        return torch.cat(parts)[torch.tensor(order).argsort()]

    def __call__(self, prompts: Sequence[str], replies: Sequence[str]) -> Tensor:
        texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        return self.logits(texts)[:, self.label]


def _label_index(config: Any, name: str, label: str | None) -> int:
    labels = {str(text).lower(): int(index) for index, text in config.id2label.items()}
    if label is None and len(labels) == 1:
        return 0
    if label is None or label.lower() not in labels:
        problem = "has several labels" if label is None else f"has no label {label!r}"
        raise InputError(
            f"{name} {problem}; choose the reward's from {', '.join(config.id2label.values())} "
            "(--reward-label)"
        )
    return labels[label.lower()]


def _name(source: Source) -> str:
    if isinstance(source, str):
        return source
    return getattr(source, "__name__", None) or getattr(source, "name", type(source).__name__)


def wanted_columns(function: RewardFunction, available: Sequence[str]) -> list[str]:
    """The columns that `function` takes. Raises if it could not be called with them."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in that does not say
        return []
    parameters = list(signature.parameters.values())
    own = [parameter.name for parameter in parameters[:2]]
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    names = [x for x in available if x not in own and (takes_all or x in signature.parameters)]
    try:
        signature.bind([], [], **dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"the reward function {_name(function)} must take (prompts, replies), then only "
            f"columns of the prompts ({', '.join(available) or 'there are none'}): {error}"
        ) from error
    return names


def _call(
    function: RewardFunction, prompts: list[str], replies: list[str], columns: Mapping[str, Any]
) -> Tensor:
    extra = {name: columns[name] for name in wanted_columns(function, list(columns))}
    try:
        result = function(list(prompts), list(replies), **extra)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise TrainingError(
            f"the reward function {_name(function)} raised {type(error).__name__}: "
            f"{first_line(error)} ({frame.filename} line {frame.lineno})"
        ) from error
    try:
        scores = [float(score) for score in result]
    except (TypeError, ValueError, RuntimeError):
        scores = []
    if len(scores) != len(replies):
        raise TrainingError(
            f"the reward function {_name(function)} must return one number for each of the "
            f"{len(replies)} replies, but returned {first_line(Exception(repr(result)))[:80]}"
        )
    return torch.tensor(scores)


class Rewards:
    """A weighted sum of sources. The adapters among them share the scoring pass."""

    def __init__(self, model: MultiAdapterModel, reward: Reward | None) -> None:
        single = isinstance(reward, str) or callable(reward)
        self.sources: list[Any] = [(reward, 1.0)] if single else list(reward or ())  # type: ignore[arg-type]
        for entry in self.sources:
            if (
                not isinstance(entry, tuple | list)
                or len(entry) != 2
                or not math.isfinite(entry[1])
            ):
                raise InputError("several rewards must be given as (reward, finite weight) pairs")
        self.adapters = list(dict.fromkeys(x for x, _ in self.sources if isinstance(x, str)))
        self.functions = [x for x, _ in self.sources if not isinstance(x, str)]
        for name in self.adapters:
            if model.adapter(name).kind != "score":
                raise InputError(f"the adapter {name!r} has no score head; train a reward adapter")

    def total(
        self,
        from_adapters: Mapping[str, Tensor],
        texts: tuple[Any, Any],
        columns: Mapping[str, Any],
    ) -> tuple[Tensor, dict[str, float]]:
        """The scores, on the CPU, and each source's mean if there are several."""
        if not self.sources:
            raise InputError("the rollout has no scores and the trainer has no reward; give one")
        parts = [
            from_adapters[x].cpu() if isinstance(x, str) else _call(x, *texts, columns)
            for x, _ in self.sources
        ]
        means = {
            f"env/reward_{index + 1}_mean": part.mean().item() for index, part in enumerate(parts)
        }
        weights = torch.tensor([float(weight) for _, weight in self.sources])
        return (torch.stack(parts, 1) * weights).sum(1), means if len(parts) > 1 else {}
