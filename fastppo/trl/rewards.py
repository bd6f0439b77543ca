"""TRL's `reward_funcs`, as rewards of the engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastppo import hub
from fastppo.errors import InputError
from fastppo.guest.running import is_async, name_of
from fastppo.text import Text, load_tokenizer

Function = Callable[..., Any]


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def paired(reward_funcs: Any, tokenizers: Any, args: Any) -> list[tuple[Any, Any, float]]:
    """(each reward, its tokenizer or None, its weight). Nothing is loaded yet."""
    rewards = _listed(reward_funcs)
    for reward in rewards:
        if not (isinstance(reward, str) or callable(reward)):
            raise InputError(
                f"reward_funcs holds a {type(reward).__name__}; give functions, or reward models "
                "or their names"
            )
    own = _listed(tokenizers) or [None] * len(rewards)
    weights = [1.0] * len(rewards) if args.reward_weights is None else args.reward_weights
    for name, given in (("reward_processing_classes", own), ("reward_weights", weights)):
        if len(given) != len(rewards):
            raise InputError(
                f"{name} has {len(given)} entries, but needs {len(rewards)}, as reward_funcs has"
            )
    return list(zip(rewards, own, weights, strict=True))


class RewardModel:
    """A classifier's first logit, on a prompt and its completion with no token added."""

    def __init__(self, model: Any, tokenizer: Any, args: Any, device: torch.device) -> None:
        trusted = args.trust_remote_code
        name = model if isinstance(model, str) else model.config.name_or_path
        with hub.loading(name):
            if isinstance(model, str):
                model = transformers.AutoModelForSequenceClassification.from_pretrained(
                    name,
                    num_labels=1,
                    dtype=(args.model_init_kwargs or {}).get("dtype", "auto"),
                    use_safetensors=True,
                    trust_remote_code=trusted,
                )
            tokenizer = load_tokenizer(name, None, trusted) if tokenizer is None else tokenizer
        self.__name__ = name.rpartition("/")[2]
        self._model = model.to(device).eval()
        self._text = Text(tokenizer, name)
        self._variables = args.chat_template_kwargs or {}
        self._at_once = args.per_device_train_batch_size
        self._pad = (
            tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        )
        model.config.get_text_config().pad_token_id = self._pad  # it finds the last token by this

    def _ids(self, whole: Any) -> Tensor:
        if not isinstance(whole, str):
            whole = self._text.template.render(whole, self._variables, open_turn=False)
        return torch.tensor(self._text.encode_text(whole, framed=False), device=self._model.device)

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: object) -> Tensor:
        rows = [self._ids(x + y) for x, y in zip(prompts, completions, strict=True)]
        scores = []
        for start in range(0, len(rows), self._at_once):
            some = rows[start : start + self._at_once]
            ids = pad_sequence(some, batch_first=True, padding_value=self._pad)
            real = pad_sequence(list(map(torch.ones_like, some)), batch_first=True)
            scores.append(self._model(input_ids=ids, attention_mask=real).logits[:, 0])
        return torch.cat(scores).float().cpu()


def as_called_by_trl(function: Function, state: Callable[[], Any], environments: bool) -> Function:
    """It gets every keyword, whatever its parameters are named, and the trainer's own state."""

    def call(**given: Any) -> Any:
        for name in ("completion", *([] if environments else ["environments"])):
            given.pop(name, None)
        return function(**given | {"trainer_state": state()})

    async def call_async(**given: Any) -> Any:
        return await call(**given)

    chosen = call_async if is_async(function) else call
    chosen.__name__ = name_of(function)
    return chosen
