"""Prompts, their replies and their scores: what passes from a sampler to the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastppo import ranks
from fastppo.errors import InputError
from fastppo.text import Messages, Text
from fastppo.text.template import Parsed, was_conversation
from fastppo.train.batching.sequences import Sequences

Rows = Sequence[Sequence[float]] | Sequence[Tensor] | Tensor
Own = TypeVar("Own", bound="Rollout")
# How a field follows the rows: an entry for each, a padded tensor, or a list under each name.
_REPLY, _TOKEN, _NAME = ({"each": unit} for unit in ("reply", "token", "name"))


def _as_lists(rows: Rows) -> list[list[Any]]:
    return [row.tolist() if hasattr(row, "tolist") else list(row) for row in rows]


@dataclass
class Rollout:
    """Prompts and their replies, with whatever else their sampler knows of them.

    Per-token tensors are [batch, longest reply], aligned with the replies.
    """

    prompt_ids: list[list[int]] = field(metadata=_REPLY)
    reply_ids: list[list[int]] = field(metadata=_REPLY)
    _: KW_ONLY
    loss_mask: list[list[bool]] | None = field(default=None, metadata=_REPLY)
    """Which reply tokens are the policy's. None is all, up to the first end token."""
    ended: list[bool] | None = field(default=None, metadata=_REPLY)
    scores: Tensor | None = field(default=None, metadata=_REPLY)

    prompts: list[str] | None = field(default=None, metadata=_REPLY)
    replies: list[str] | None = field(default=None, metadata=_REPLY)
    conversations: list[Messages] | None = field(default=None, metadata=_REPLY)
    """With an environment: the prompt's messages, then every turn and tool result."""
    environments: Sequence[Any] = ()
    """Each row's `EnvironmentInstance`, for the rewards to see."""
    seed: int | None = None
    """For the global generators, while reward functions run."""
    columns: Mapping[str, list[Any]] = field(default_factory=dict, metadata=_NAME)
    """The prompts' other fields, for a reward function that asks for them."""
    columns_read: Sequence[str] = ()
    """Those that a reward or an environment names. No other column is ever written out."""

    logprobs: Tensor | None = field(default=None, metadata=_TOKEN)
    sampler_logprobs: Tensor | None = field(default=None, metadata=_TOKEN)
    """In place of `logprobs`, where they need not equal what training computes."""
    values: Tensor | None = field(default=None, metadata=_TOKEN)
    """A sampler may give those of the sampling adapter's own head."""
    metrics: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.prompt_ids)

    @classmethod
    def from_tokens(
        cls,
        prompt_ids: Rows,
        reply_ids: Rows,
        scores: Sequence[float] | Tensor | None = None,
        loss_mask: Rows | None = None,
        *,
        logprobs: Rows | None = None,
        columns: Mapping[str, Sequence[Any]] | None = None,
        ended: Sequence[bool] | None = None,
    ) -> "Rollout":
        """Replies sampled elsewhere. Prompts must not be padded; replies may be, after their end.

        Without `scores`, the trainer's reward gives them. `loss_mask` is 0 at reply tokens that
        the policy did not write, such as a tool's output. `logprobs` are the sampler's.
        `columns` go to reward functions that name them. `ended` says which replies finished before
        the length limit; by default, those that close with an end token.
        With several ranks, each gives its own share, which may be empty.
        """
        prompts = _as_lists(prompt_ids)
        replies = _as_lists(reply_ids)
        if len(prompts) != len(replies) or (not prompts and ranks.count() == 1):
            raise InputError(
                f"there are {len(prompts)} prompts and {len(replies)} replies; "
                "give one reply for each prompt, and at least one"
            )
        for name, rows in (("prompt", prompts), ("reply", replies)):
            if not all(rows):
                raise InputError(f"{name} {rows.index([])} is empty; each needs a token or more")
            if any(isinstance(row[0], str) for row in rows):
                raise InputError(f"each {name} must be token ids; encode texts first")

        def per_token(name: str, given: Rows) -> list[list[Any]]:
            rows = _as_lists(given)
            if [len(row) for row in rows] != [len(reply) for reply in replies]:
                raise InputError(f"{name} needs one entry for each token of each reply")
            return rows

        def per_reply(name: str, given: Sequence[Any]) -> list[Any]:
            if isinstance(given, str) or len(given) != len(replies):
                raise InputError(f"{name} needs one entry for each of the {len(replies)} replies")
            return list(given)

        rollout = cls(prompts, replies)
        rollout.columns = {x: per_reply(f"the column {x!r}", y) for x, y in (columns or {}).items()}
        if ended is not None:
            rollout.ended = list(map(bool, per_reply("ended", ended)))
        if scores is not None:
            rollout.scores = torch.tensor([float(score) for score in scores])
            if len(rollout.scores) != len(prompts):
                raise InputError(f"there are {len(scores)} scores for {len(prompts)} replies")
        if loss_mask is not None:
            rollout.loss_mask = [list(map(bool, row)) for row in per_token("loss_mask", loss_mask)]
        if logprobs is not None and prompts:
            reported = [torch.tensor(row) for row in per_token("logprobs", logprobs)]
            rollout.sampler_logprobs = pad_sequence(reported, batch_first=True).float()
        return rollout

    def sequences(self) -> Sequences:
        return Sequences.of(self.prompt_ids, self.reply_ids, self.loss_mask)

    def decoded(self: Own, text: Text) -> Own:
        """With the texts, unless the sampler has given them."""
        prompts = self.prompts or [text.decode(ids) for ids in self.prompt_ids]
        replies = list(self.replies or map(text.decode_reply, self.prompt_ids, self.reply_ids))
        for row, prompt in enumerate(() if self.conversations else prompts):
            unread = was_conversation(prompt) and not isinstance(replies[row], Parsed)
            if unread and (message := text.parsed(self.prompt_ids[row], self.reply_ids[row])):
                replies[row] = parsed = Parsed(replies[row])
                parsed.message = message
        return replace(self, prompts=prompts, replies=replies)

    def trimmed(self: Own, end_tokens: Sequence[int]) -> Own:
        """Without the padding after each reply's last token, so that its score lands there."""
        lengths = []
        for row, reply in enumerate(self.reply_ids):
            if self.loss_mask is None:
                ends = (i for i, token in enumerate(reply) if token in end_tokens)
                last = next(ends, len(reply) - 1)
            else:
                last = max((i for i, keep in enumerate(self.loss_mask[row]) if keep), default=0)
            lengths.append(last + 1)
        replies = [reply[:n] for reply, n in zip(self.reply_ids, lengths, strict=True)]
        return replace(
            self,
            reply_ids=replies,
            loss_mask=self.loss_mask
            and [x[:n] for x, n in zip(self.loss_mask, lengths, strict=True)],
            ended=self.ended or [reply[-1] in end_tokens for reply in replies],
            metrics=dict(self.metrics),
            **{name: x[:, : max(lengths)] for name, x in self._known(_TOKEN).items()},
        )

    def _known(self, kind: Mapping[str, str]) -> dict[str, Any]:
        names = (x.name for x in fields(self) if x.metadata == kind)
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    def take(self: Own, rows: Sequence[int]) -> Own:
        """These rows, with what is known of them, and no metrics."""
        longest = max(len(self.reply_ids[row]) for row in rows)

        def of(x: Any) -> Any:
            return x[list(rows)] if torch.is_tensor(x) else [x[row] for row in rows]

        taken = {name: of(x) for name, x in self._known(_REPLY).items()}
        taken |= {name: of(x)[:, :longest] for name, x in self._known(_TOKEN).items()}
        for name, lists in self._known(_NAME).items():
            taken[name] = {key: of(x) for key, x in lists.items()}
        return replace(self, environments=(), metrics={}, **taken)

    def to(self: Own, device: torch.device | str) -> Own:
        """A copy whose per-token tensors are on `device`."""
        return replace(self, **{name: x.to(device) for name, x in self._known(_TOKEN).items()})


@dataclass(kw_only=True)
class ScoredRollout(Rollout):
    """What the scorer makes of a rollout. Every rank has the same."""

    ended: list[bool] = field(metadata=_REPLY)
    scores: Tensor = field(metadata=_REPLY)
    """NaN where no reward judged the reply."""
    rewards: Mapping[str, list[float]] = field(default_factory=dict, metadata=_NAME)
    """Each source's scores, unweighted, with NaN where it gave none."""
    judge_scores: Tensor | None = field(default=None, metadata=_REPLY)
    """By a reward that is not trained on."""
    logprobs: Tensor = field(metadata=_TOKEN)
    ref_logprobs: Tensor | None = field(default=None, metadata=_TOKEN)
    exact_kl: Tensor | None = field(default=None, metadata=_TOKEN)
    teacher_logprobs: Tensor | None = field(default=None, metadata=_TOKEN)
    """These three are there if the objective needs them."""

    def reward_means(self) -> dict[str, float]:
        """Of each source, over the replies that it judged."""
        means = {}
        for name, scores in self.rewards.items():
            if not (mean := torch.tensor(scores).nanmean()).isnan():
                means[f"rewards/{name}"] = mean.item()
        return means

    def check_groups(self, size: int) -> None:
        # An environment may add another observation to the prompt each time.
        prompts = self.prompt_ids if self.conversations is None else [[]] * len(self)
        if len(prompts) % size or any(x != prompts[i - i % size] for i, x in enumerate(prompts)):
            raise InputError(
                "this objective compares replies to one prompt; "
                f"give each prompt {size} times in a row, or change group_size"
            )

    @classmethod
    def joined(cls, parts: Sequence["ScoredRollout"]) -> "ScoredRollout":
        """One after another, with what all of them know."""
        first = parts[0]
        longest = max(len(reply) for part in parts for reply in part.reply_ids)
        found: dict[str, Any] = {"columns_read": first.columns_read}
        for kind in (_REPLY, _TOKEN):
            for name in first._known(kind):
                each = [getattr(part, name) for part in parts]
                if any(x is None for x in each):
                    continue
                if kind is _TOKEN:
                    each = [F.pad(x, (0, longest - x.shape[1])) for x in each]
                found[name] = torch.cat(each) if torch.is_tensor(each[0]) else list(chain(*each))
        for name, lists in first._known(_NAME).items():
            found[name] = {
                key: [x for part in parts for x in getattr(part, name).get(key, [None] * len(part))]
                for key in lists
            }
        if any(part.loss_mask for part in parts):
            masks = (x.loss_mask or [[True] * len(reply) for reply in x.reply_ids] for x in parts)
            found["loss_mask"] = list(chain(*masks))
        whole = cls(**found)
        for key in dict.fromkeys(key for part in parts for key in part.metrics):
            given = [(part.metrics[key], len(part)) for part in parts if key in part.metrics]
            mean = sum(x * rows for x, rows in given) / sum(rows for _, rows in given)
            whole.metrics[key] = max(given)[0] if key.startswith("time/") else mean
        return whole
