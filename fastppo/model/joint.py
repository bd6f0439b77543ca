"""Several batches, each under adapters of its own, in one pass over the base."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastppo.model.adapters.adapter import Adapter
from fastppo.model.network import Network, Share
from fastppo.model.scoring import AdapterOutput, Layout, States, read


class Reading(NamedTuple):
    """The arguments of `score` for one batch. The base `joins` its adapters."""

    layout: Layout
    adapters: Sequence[Adapter]
    temperature: float
    with_entropy: bool


def score_jointly(
    base: Network, readings: Sequence[Reading], recompute: bool
) -> list[list[AdapterOutput]]:
    """On the CPU kernels, outputs and gradients have the bits of separate passes."""
    shares = [
        Share(x.layout.packed, x.adapters, list(map(x.layout.wanted, x.adapters))) for x in readings
    ]
    sizes = [len(rows) for share in shares for rows in share.wanted]
    parts = iter(base.joint_hidden(shares, recompute).split(sizes))
    states = [[States(x.layout, adapter, next(parts)) for adapter in x.adapters] for x in readings]

    alike = defaultdict[tuple[float, bool], list[States]](list)
    for reading, own in zip(readings, states, strict=True):
        alike[reading.temperature, reading.with_entropy] += own
    outputs: dict[States, AdapterOutput] = {}
    for options, together in alike.items():
        outputs.update(zip(together, read(base.head, together, *options), strict=True))
    return [[outputs[x] for x in own] for own in states]
