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


def preference_loss(log_ratios: Tensor, lengths: Tensor, config: DPOConfig) -> Tensor:
    """Each pair's. Both are [pairs, chosen and rejected], and the log-ratios are summed."""
    if config.loss == "ipo":
        chosen, rejected = (log_ratios / lengths.clamp_min(1)).unbind(1)
        return (chosen - rejected - 1 / (2 * config.beta)).square()
    chosen, rejected = log_ratios.unbind(1)
    return -F.logsigmoid(config.beta * (chosen - rejected))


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

    def _logp(
        self, pairs: Sequence[PreferencePair], prefix: Prefix | None, *adapters: str
    ) -> Tensor:
        """[adapters, pairs, chosen and rejected], from one pass that reads each prompt once."""
        prompts = [pair.prompt for pair in pairs for _ in pair[1:]]
        replies = [reply for pair in pairs for reply in pair[1:]]
        batch = Sequences.of(prompts, replies, prefix=prefix)
        recompute = self.config.gradient_checkpointing
        out = batch.run(self.model, adapters, gradient_checkpointing=recompute)
        return torch.stack([out[name].logprobs.sum(1).view(-1, 2) for name in adapters])

    def _figures(
        self, pairs: Sequence[PreferencePair], logp: Tensor, ref_logp: Tensor
    ) -> dict[str, Tensor]:
        """For each pair. A reply's implicit reward is beta times its log-ratio."""
        lengths = torch.tensor([[len(pair.chosen), len(pair.rejected)] for pair in pairs])
        log_ratios = logp - ref_logp
        chosen, rejected = (self.config.beta * log_ratios).unbind(1)
        return {
            "loss": preference_loss(log_ratios, to_device(lengths, logp.device), self.config),
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "chosen_logp": logp[:, 0],
        }

    def sums(self, prefix: Prefix | None, items: Sequence[PreferencePair]) -> dict[str, Tensor]:
        """In the policy's pass, the reference's rows would be kept, and go through backward too."""
        with torch.no_grad():
            (ref_logp,) = self._logp(items, prefix, REFERENCE)
        (logp,) = self._logp(items, prefix, self.adapter)
        return {key: x.sum() for key, x in self._figures(items, logp, ref_logp).items()}

    @torch.no_grad()
    def logprobs(self, pairs: Sequence[PreferencePair]) -> Tensor:
        """[the policy's and the reference's, pairs, chosen and rejected]"""
        logp = torch.zeros(2, len(pairs), 2)
        for rows, prefix in self.plan(pairs).of_rank():
            logp[:, rows] = self._logp(
                [pairs[x] for x in rows], prefix, self.adapter, REFERENCE
            ).cpu()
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
