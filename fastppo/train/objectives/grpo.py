"""GRPO: a score against its group's, with the KL penalty as a term of the loss."""

from torch import Tensor

from fastppo import ops
from fastppo.train.objectives.clipped import GroupObjective, on_every_token
from fastppo.train.objectives.experience import Experience, Signals
from fastppo.train.objectives.groups import Groups
from fastppo.train.objectives.objective import Prediction


class GRPO(GroupObjective):
    def advantages(self, signals: Signals) -> ops.Advantages:
        groups = Groups.of(signals.scores, signals.judged, self.config.group_size)
        gains = groups.above_mean(self.config.advantage_scale)
        return on_every_token(gains, signals.mask, self.kl(signals))

    def mini_batch(self, batch: Experience) -> Experience:
        return batch if batch.kl_coef else super().mini_batch(batch)

    def loss(self, batch: Experience, predicted: Prediction) -> tuple[Tensor, dict[str, Tensor]]:
        loss, stats = super().loss(batch, predicted)
        kl = ops.kl_estimate(
            predicted.logp, batch.ref_logp, kind="k3", mask=batch.mask, backend=batch.backend
        )
        return loss + self.aggregated(kl, batch, batch.kl_coef), stats
