"""Trains a reward adapter on preference pairs, on the same base that PPO will use."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo import ranks
from fastppo.config.defaults import JobTraits, settled
from fastppo.config.training import PPOConfig, RewardConfig
from fastppo.model import MultiAdapterModel
from fastppo.model.adapters.adapter import Calibration
from fastppo.model.multi_adapter import REFERENCE
from fastppo.model.prefix import Prefix
from fastppo.text.examples import Encoder, PreferencePair
from fastppo.train.batching.passes import Load
from fastppo.train.batching.prompts import JUNK, seed_for
from fastppo.train.batching.sequences import Sequences
from fastppo.train.monitor.evaluation import probe_reward
from fastppo.train.monitor.probes import Probe
from fastppo.train.rewards import Rewards, Source
from fastppo.train.roles import config_for
from fastppo.train.samplers import LocalSampler
from fastppo.train.scorer import Scorer
from fastppo.train.supervised.junk import junk_pairs, parting
from fastppo.train.supervised.pairs import PairAlgorithm, measure_scores, wins

_CENTRING_PAIRS, _LENT = 128, 4


def _margins(chosen: Tensor, rejected: Tensor) -> Tensor:
    """At each token. Past its end, the shorter reply keeps its last score."""
    longest = max(len(chosen), len(rejected))
    first, second = (torch.cat([x, x[-1:].expand(longest - len(x))]) for x in (chosen, rejected))
    return first - second


class RewardAlgorithm(PairAlgorithm):
    """Rows hold "chosen" and "rejected" replies, and perhaps a "prompt" or a conversation."""

    command = "reward"
    config: RewardConfig
    reported = "loss", "accuracy"

    def __init__(
        self, model: MultiAdapterModel, config: RewardConfig | None = None, adapter: str = "reward"
    ) -> None:
        super().__init__(model, config_for(model, config, RewardConfig), adapter, "score")

    def finish(self, items: Sequence[PreferencePair]) -> None:
        """Centres and calibrates the scores, and freezes the adapter, ready for PPO."""
        adapter = self.model.adapter(self.adapter).requires_grad_(False)
        scores = self.scores(items[:: -(-len(items) // _CENTRING_PAIRS)])
        adapter.head_bias.sub_(scores.mean().item())
        spread = scores.std().item()
        adapter.calibration = Calibration(0.0, spread) if spread > 0 else None

    def _bundles(self, batch: Sequence[PreferencePair]) -> list[list[PreferencePair]]:
        config = self.config
        seed = seed_for(config.seed, JUNK, self.steps)
        junk = junk_pairs(batch, config.junk, config.junk_share, seed)
        return [[pair, *own] for pair, own in zip(batch, junk, strict=True)]

    def _bundle_load(self, bundle: Sequence[PreferencePair]) -> Load:
        """A junk pair has one side of the real one."""
        real = self.load(bundle[0])
        return real._replace(size=real.size + sum(len(junk.rejected) for junk in bundle[1:]))

    def _read(self, pairs: Sequence[PreferencePair], prefix: Prefix | None) -> list[Tensor]:
        """Each reply's scores, at its tokens and at the one before them, if there is any."""
        rows = [(pair.prompt, reply) for pair in pairs for reply in pair[1:]]
        rows = [(prompt or reply * (len(reply) == 1), reply) for prompt, reply in rows]
        read = [prompt[-1:] + reply for prompt, reply in rows]
        batch = Sequences.of([prompt[:-1] for prompt, _ in rows], read, prefix=prefix)
        recompute = self.config.gradient_checkpointing
        out = batch.run(
            self.model, [self.adapter], token_scores=True, gradient_checkpointing=recompute
        )
        scores = out[self.adapter].token_scores
        return [own[: len(tokens)] for own, tokens in zip(scores, read, strict=True)]

    def sums(self, prefix: Prefix | None, items: Sequence[PreferencePair]) -> dict[str, Tensor]:
        """PPO scores replies that ended and replies that were cut off, so both kinds of place are
        trained, with half of the loss each."""
        scores = self._read(items, prefix)
        at_end, before = [], []
        for pair, chosen, rejected in zip(items, scores[::2], scores[1::2], strict=True):
            at_end.append(chosen[-1] - rejected[-1])
            margins = chosen[-2:-1] - rejected[-2:-1]
            if self.config.every_token:
                margins = _margins(chosen[-len(pair.chosen) :], rejected[-len(pair.rejected) :])
                margins = margins[min(parting(pair), len(margins) - 1) :]
            before.append(F.logsigmoid(margins).mean())
        ends = torch.stack(at_end)
        loss = -(F.logsigmoid(ends) + torch.stack(before)).sum() / 2
        return {"loss": loss, "accuracy": wins(ends).sum()}

    @torch.no_grad()
    def scores(self, pairs: Sequence[PreferencePair]) -> Tensor:
        """[pairs, chosen and rejected]"""
        scores = torch.zeros(len(pairs), 2)
        for rows, prefix in self.plan(pairs).of_rank():
            read = self._read([pairs[row] for row in rows], prefix)
            scores[rows] = torch.stack([x[-1] for x in read]).view(-1, 2).cpu()
        ranks.add_up([scores])
        return scores

    def measure(self, pairs: Sequence[PreferencePair]) -> dict[str, float]:
        return measure_scores(pairs, self.scores(pairs))

    def probe(self, pairs: Sequence[PreferencePair]) -> list[Probe]:
        return probe_on_pairs(self.model, self.adapter, self.encoder, pairs, self.config.seed)


def probe_on_pairs(
    model: MultiAdapterModel,
    reward: Source,
    encoder: Encoder,
    pairs: Sequence[PreferencePair],
    seed: int,
) -> list[Probe]:
    """As a run probes it: junk is compared with what the model itself replies, not with the pairs.

    A pair without a prompt lends the first tokens of one of its texts.
    """
    text = encoder.text
    room = min(encoder.max_length, model.context // 2)
    prompts = [
        text.keep_end(x.prompt, room) if text.decode(x.prompt) else x.prompt + x[1 + i % 2][:_LENT]
        for i, x in enumerate(pairs)
    ]
    in_turns = text.holds_turns(text.decode(prompts[0], keep_special=True))
    job = JobTraits(model.context, in_turns, calibrated=True, samples_all=True)
    config = settled(PPOConfig(seed=seed), job)
    scorer = Scorer(model, config, Rewards(model, reward))
    return probe_reward(LocalSampler(model, config), scorer, prompts, REFERENCE)
