"""How scores become advantages. This is all that PPO, GRPO and RLOO differ in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastppo import ops
from fastppo.train.config import PPOConfig


class Signals(NamedTuple):
    """Scores are [batch], and the rest [batch, longest reply]."""

    scores: Tensor
    logp: Tensor
    ref_logp: Tensor
    values: Tensor
    mask: Tensor
    kl_coef: float
    kl_kind: str
    exact_kl: Tensor | None = None
    """Each position's KL over the whole vocabulary, which then takes the estimate's place."""

    @property
    def kl_inputs(self) -> tuple[Tensor, Tensor, str]:
        if self.exact_kl is None:
            return self.logp, self.ref_logp, self.kl_kind
        return self.exact_kl, torch.zeros_like(self.logp), "k1"  # a difference passes it through


class Algorithm(NamedTuple):
    estimate: Callable[[Signals, PPOConfig, str | None], ops.Advantages]
    kl_in_loss: bool = False
    """Whether the KL penalty is a term of the loss, rather than part of the reward."""


def _charge_own_token(found: ops.Advantages, x: Signals) -> ops.Advantages:
    """A position's exact KL is the same whichever token is chosen there, so as a reward it cannot
    pull that choice back. The token's own log-ratio does, and completes the KL's gradient.
    """
    if x.exact_kl is None:
        return found
    excess = torch.where(x.mask, x.logp - x.ref_logp - x.exact_kl, 0)
    return found._replace(advantages=found.advantages - x.kl_coef * excess)


def _gae(x: Signals, config: PPOConfig, backend: str | None) -> ops.Advantages:
    logp, ref_logp, kind = x.kl_inputs
    whiten, exact = config.whiten == "batch", x.exact_kl is not None
    found = ops.advantages(
        *(x.scores, logp, ref_logp, x.values, x.mask),
        kl_coef=x.kl_coef,
        kind=kind,
        gamma=config.gamma,
        lam=config.lam,
        whiten=whiten and not exact,
        backend=backend,
    )
    found = _charge_own_token(found, x)
    if whiten and exact:
        return found._replace(advantages=ops.whiten(found.advantages, x.mask, backend=backend))
    return found


def _kl(x: Signals, backend: str | None) -> Tensor:
    logp, ref_logp, kind = x.kl_inputs
    return ops.kl_estimate(logp, ref_logp, kind=kind, mask=x.mask, backend=backend)


def _on_every_token(per_reply: Tensor, x: Signals, kl: Tensor) -> ops.Advantages:
    return ops.Advantages(per_reply.reshape(-1, 1) * x.mask, torch.zeros_like(kl), kl)


def _group_relative(x: Signals, config: PPOConfig, backend: str | None) -> ops.Advantages:
    groups = x.scores.view(-1, config.group_size)
    centred = groups - groups.mean(1, keepdim=True)
    return _on_every_token(centred / (groups.std(1, keepdim=True) + 1e-4), x, _kl(x, backend))


def _leave_one_out(x: Signals, config: PPOConfig, backend: str | None) -> ops.Advantages:
    kl, size = _kl(x, backend), config.group_size
    groups = (x.scores - x.kl_coef * kl.sum(1)).view(-1, size)
    others = (groups.sum(1, keepdim=True) - groups) / (size - 1)
    return _charge_own_token(_on_every_token(groups - others, x, kl), x)


ALGORITHMS = {
    "ppo": Algorithm(_gae),
    "grpo": Algorithm(_group_relative, kl_in_loss=True),
    "rloo": Algorithm(_leave_one_out),
}
