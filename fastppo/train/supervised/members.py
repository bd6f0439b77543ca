"""Trains the members of an ensemble side by side, on one base."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from fastppo.config.training import RewardConfig
from fastppo.model import MultiAdapterModel
from fastppo.text.examples import Place, PreferencePair, Row
from fastppo.train.monitor.probes import Probe
from fastppo.train.rewards import Ensemble
from fastppo.train.roles import config_for
from fastppo.train.state import State, check_state
from fastppo.train.supervised.algorithm import AdapterAlgorithm
from fastppo.train.supervised.pairs import measure_scores
from fastppo.train.supervised.reward_model import RewardAlgorithm, probe_on_pairs


def member_seed(seed: int, index: int) -> int:
    return (seed + index) % 2**64


class EnsembleAlgorithm(AdapterAlgorithm[PreferencePair]):
    """Each member ends as a `RewardTrainer` would leave it, with its index added to the seed."""

    command = "reward"

    def __init__(
        self, model: MultiAdapterModel, config: RewardConfig | None, adapters: Sequence[str]
    ) -> None:
        self.model = model
        self.config = config = config_for(model, config, RewardConfig)
        self.ensemble = Ensemble(adapters)
        self.members = [
            RewardAlgorithm(model, replace(config, seed=member_seed(config.seed, index)), name)
            for index, name in enumerate(adapters)
        ]
        self.adapters = adapters
        self.encoder = self.members[0].encoder
        self.optimizer = self.members[0].optimizer
        """The first that a step moves."""
        self.steps = 0

    def encode(self, rows: Iterable[Row], place: Place | None = None) -> list[PreferencePair]:
        return self.encoder.pairs(rows, place)

    def rewind(self, total: int) -> None:
        for member in self.members:
            member.rewind(total)
        self.steps = self.members[-1].steps

    def step(self, items: Sequence[PreferencePair]) -> dict[str, float]:
        rows = [member.step(items) for member in self.members]
        self.steps += 1
        return _together(rows)

    def finish(self, items: Sequence[PreferencePair]) -> None:
        for member in self.members:
            member.finish(items)

    def _read(self, scores: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        names = self.ensemble.members
        if all(self.model.adapter(name).calibration for name in names):
            return self.ensemble.read(self.model, dict(zip(names, scores, strict=True)))
        # Until training ends, these scores' own spread stands in for the calibration.
        each = torch.stack([(x - x.mean()) / x.std().clamp_min(1e-6) for x in scores], 1)
        return each.mean(1), each.std(1, correction=0)

    def measure(self, pairs: Sequence[PreferencePair]) -> dict[str, float]:
        """Of the members' mean, and each one's accuracy."""
        each = [member.scores(pairs) for member in self.members]
        mean, spread = self._read([scores.flatten() for scores in each])
        found = measure_scores(pairs, mean.view(-1, 2))
        for number, scores in enumerate(each, 1):
            found[f"eval/member_{number}_accuracy"] = measure_scores(pairs, scores)["eval/accuracy"]
        return found | {"eval/disagreement": spread.mean().item()}

    def probe(self, pairs: Sequence[PreferencePair]) -> list[Probe]:
        return probe_on_pairs(self.model, self.ensemble, self.encoder, pairs, self.config.seed)

    def state_dict(self, copy: bool = True) -> State:
        state: State = {"steps": self.steps}
        for index, member in enumerate(self.members):
            state |= {f"{index}/{name}": x for name, x in member.state_dict(copy).items()}
        return state

    def load_state_dict(self, state: State) -> None:
        check_state(state)
        for index, member in enumerate(self.members):
            start = f"{index}/"
            own = {
                name.removeprefix(start): x for name, x in state.items() if name.startswith(start)
            }
            member.load_state_dict(own)
        self.steps = state["steps"]


def _together(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    means = {key: fmean(row[key] for row in rows) for key in rows[0]}
    return means | {
        "step": rows[0]["step"],
        "time/step": sum(row["time/step"] for row in rows),
        "memory/peak_bytes": rows[-1]["memory/peak_bytes"],
    }
