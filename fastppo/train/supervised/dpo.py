"""Direct preference optimisation: a policy learns from pairs, with no sampling and no reward."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo import ranks
from fastppo.config.training import DPOConfig
from fastppo.errors import InputError
from fastppo.model import MultiAdapterModel
from fastppo.model.blocks.batch import to_device
from fastppo.model.io.saved import checksum
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.prefix import Prefix
from fastppo.text.examples import PreferencePair
from fastppo.train.batching.sequences import Sequences
from fastppo.train.roles import config_for
from fastppo.train.state import State, check_state
from fastppo.train.supervised.pairs import PairAlgorithm, measure_scores, wins


def preference_loss(
    log_ratios: Tensor, pairs: Sequence[PreferencePair], config: DPOConfig
) -> Tensor:
    """Each pair's. `log_ratios` are the replies' sums, [pairs, chosen and rejected]."""
    if config.loss == "ipo":
        lengths = torch.tensor([[len(x.chosen), len(x.rejected)] for x in pairs]).clamp_min(1)
        chosen, rejected = (log_ratios / to_device(lengths, log_ratios.device)).unbind(1)
        return (chosen - rejected - 1 / (2 * config.beta)).square()
    chosen, rejected = log_ratios.unbind(1)
    return -F.logsigmoid(config.beta * (chosen - rejected))


def reply_logprobs(
    model: MultiAdapterModel,
    adapters: Sequence[str],
    pairs: Sequence[PreferencePair],
    prefix: Prefix | None = None,
    recompute: bool = False,
) -> Tensor:
    """[adapters, pairs, chosen and rejected], from one pass that reads each prompt once.

    Without a prompt, a reply's first token has no log-prob.
    """
    rows = [(x.prompt, y) if x.prompt else (y[:1], y[1:]) for x in pairs for y in x[1:]]
    batch = Sequences.of([x for x, _ in rows], [y for _, y in rows], prefix=prefix)
    out = batch.run(model, adapters, gradient_checkpointing=recompute)
    return torch.stack([out[name].logprobs.sum(1).view(-1, 2) for name in adapters])


class DPOAlgorithm(PairAlgorithm):
    """Rows hold "chosen" and "rejected" replies, and perhaps a "prompt" or a conversation.

    The reference is the model's adapter "reference", or else the bare base.
    """

    command = "dpo"
    config: DPOConfig
    passes_to_measure = 2
    reported: tuple[str, ...] = "loss", "accuracy", "margin", "chosen_reward", "chosen_logp"

    def __init__(
        self, model: MultiAdapterModel, config: DPOConfig | None = None, adapter: str = "policy"
    ) -> None:
        config = config_for(model, config, DPOConfig)
        self.reference = model.adapters.get(REFERENCE)
        if adapter == REFERENCE or (self.reference and self.reference.kind != "value"):
            raise InputError(f"DPO's {REFERENCE!r} must be a policy other than the trained one")
        rate = config.rate(model.adapter(adapter).is_lora)
        super().__init__(model, replace(config, learning_rate=rate), adapter, "value")
        self.encoder = replace(self.encoder, as_sampled=True)
        self._reference_sum = checksum(self.reference.tensors() if self.reference else {})

    def compared(self, pairs: Sequence[PreferencePair], prefix: Prefix | None) -> Tensor:
        """[the policy's and the reference's, pairs, chosen and rejected]

        The two share a pass unless there is a backward, which would run through the rows of both.
        """
        if not torch.is_grad_enabled():
            return reply_logprobs(self.model, [self.adapter, REFERENCE], pairs, prefix)
        with torch.no_grad():
            theirs = reply_logprobs(self.model, [REFERENCE], pairs, prefix)
        recompute = self.config.gradient_checkpointing
        return torch.cat(
            [reply_logprobs(self.model, self.adapters, pairs, prefix, recompute), theirs]
        )

    def _figures(
        self, pairs: Sequence[PreferencePair], logp: Tensor, ref_logp: Tensor
    ) -> dict[str, Tensor]:
        """For each pair. A reply's implicit reward is beta times its log-ratio."""
        log_ratios = logp - ref_logp
        chosen, rejected = (self.config.beta * log_ratios).unbind(1)
        return {
            "loss": preference_loss(log_ratios, pairs, self.config),
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "chosen_logp": logp[:, 0],
        }

    def sums(self, prefix: Prefix | None, items: Sequence[PreferencePair]) -> dict[str, Tensor]:
        logp, ref_logp = self.compared(items, prefix)
        return {key: x.sum() for key, x in self._figures(items, logp, ref_logp).items()}

    @torch.no_grad()
    def logprobs(self, pairs: Sequence[PreferencePair]) -> Tensor:
        """As `compared`, for any number."""
        logp = torch.zeros(2, len(pairs), 2)
        for rows, prefix in self.plan(pairs).of_rank():
            logp[:, rows] = self.compared([pairs[row] for row in rows], prefix).cpu()
        ranks.add_up([logp])
        return logp

    def measure(self, pairs: Sequence[PreferencePair]) -> dict[str, float]:
        logp, ref_logp = self.logprobs(pairs)
        figures = self._figures(pairs, logp, ref_logp)
        of_rewards = measure_scores(pairs, self.config.beta * (logp - ref_logp))
        return of_rewards | {f"eval/{key}": x.mean().item() for key, x in figures.items()}

    def state_dict(self, copy: bool = True) -> State:
        return super().state_dict(copy) | {REFERENCE: self._reference_sum}

    def load_state_dict(self, state: State) -> None:
        check_state(state)
        if state.get(REFERENCE) != self._reference_sum:
            raise InputError(
                "the reference is not the one that this state was trained against; "
                "restore it, or start a new run"
            )
        super().load_state_dict(state)
