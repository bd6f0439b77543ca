"""Learners on one base put their small mini-batches through one pass, forward and backward."""

import time
from collections.abc import Iterable, Sequence

import torch

from fastppo.model.joint import Reading, score_jointly
from fastppo.train.passes import Plan
from fastppo.train.update.learner import Backward, Learner


def can_share(learner: Learner) -> bool:
    network = learner.model.network
    return all(
        role.model.network is network and network.joins(role.model.adapter(role.adapter))
        for role in learner.roles
    )


def _fit_together(dues: Sequence[Backward]) -> bool:
    return (
        all(can_share(due.learner) for due in dues)
        and len({due.learner.config.gradient_checkpointing for due in dues}) == 1
        and Plan.fit_in_one_pass([due.plan for due in dues])
    )


def into_passes(dues: Iterable[Backward]) -> list[list[Backward]]:
    """Each joins the first pass with room for it. The models are siblings, in one process."""
    passes: list[list[Backward]] = []
    for due in dues:
        if roomy := next((x for x in passes if _fit_together([*x, due])), None):
            roomy.append(due)
        else:
            passes.append([due])
    return passes


def backward_jointly(dues: Sequence[Backward]) -> None:
    """Takes the gradients of several mini-batches that `into_passes` has put together."""
    start = time.perf_counter()
    learners = [due.learner for due in dues]
    # In the plan's order of rows, which a learner alone would use too.
    micros = [due.batch.take(*due.plan.of_all_rows()) for due in dues]
    readings = [
        Reading(
            micro.sequences.layout(),
            [role.model.adapter(role.adapter) for role in learner.roles],
            learner.config.temperature,
            learner.objective.needs.entropy,
        )
        for learner, micro in zip(learners, micros, strict=True)
    ]
    first = learners[0]
    found = score_jointly(first.model.network, readings, first.config.gradient_checkpointing)

    losses = []
    for due, micro, outputs in zip(dues, micros, found, strict=True):
        by_role = zip(due.learner.roles, map(micro.sequences.of_replies, outputs), strict=True)
        loss, part = due.learner.loss(micro, dict(by_role))
        losses.append(due.learner.optimizer.scaled(loss))
        due.parts = [part]
    torch.autograd.backward(losses)

    seconds_a_row = (time.perf_counter() - start) / sum(len(due.plan.loads) for due in dues)
    for due in dues:
        due.seconds = seconds_a_row * len(due.plan.loads)
