"""Rows of different adapters decode in one batch, wherever they run on one network."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo.errors import InputError, warn_once
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.generate.loop import ReplyLoop
from fastppo.model.generate.sampling import Generation
from fastppo.model.network import Network, Request

NewLoop = Callable[[Network, Sequence[Adapter | None]], ReplyLoop]


def generate_routed(
    base: Network,
    adapters: Sequence[Adapter | None],
    new_loop: NewLoop,
    request: Request,
    uniform: Tensor,
) -> Generation:
    """`adapters` has one for each row."""
    networks = {x: x.runs_on(base) if x else base for x in dict.fromkeys(adapters)}
    batches: dict[Hashable, list[int]] = {}
    for row, adapter in enumerate(adapters):
        joins = networks[adapter] is base and base.decodes_jointly
        batches.setdefault(None if joins else adapter, []).append(row)
    if len(batches) > 1:
        warn_once(
            "these adapters decode in turn, which is slower: only plain LoRA adapters on the "
            "fused decoder share a batch"
        )

    parts = []
    for rows in batches.values():
        own = list(dict.fromkeys(adapters[row] for row in rows))
        loop = new_loop(networks[own[0]], own)
        if loop.turns and len(batches) > 1:
            raise InputError("turns needs rows that decode in one batch; give one adapter")
        share = request._replace(
            prompts=[request.prompts[row] for row in rows],
            limits=[request.limits[row] for row in rows],
            owners=[own.index(adapters[row]) for row in rows],
            seeds=request.seeds and [request.seeds[row] for row in rows],
        )
        parts.append(loop.generate(share, uniform[rows]))
    if len(parts) == 1:
        return parts[0]
    return _joined(parts).take(np.argsort(list(chain(*batches.values()))).tolist())


def _joined(parts: Sequence[Generation]) -> Generation:
    longest = max(part.logprobs.shape[1] for part in parts)

    def padded(tensors: list[Tensor]) -> Tensor:
        return torch.cat([F.pad(x, (0, longest - x.shape[1])) for x in tensors])

    return Generation(
        prompt_ids=[x for part in parts for x in part.prompt_ids],
        reply_ids=[x for part in parts for x in part.reply_ids],
        logprobs=padded([part.logprobs for part in parts]),
        values=padded([part.values for part in parts]),
        replies=[x for part in parts for x in part.replies or ()] or None,
        ended=[x for part in parts for x in part.ended],
    )
