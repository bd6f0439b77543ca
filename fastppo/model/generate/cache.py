"""The memory of a decoder's KV cache, and how many pages of it a request gets."""

from collections import Counter
from collections.abc import Sequence

import torch

from fastppo.errors import InputError
from fastppo.memory import free_memory
from fastppo.model.blocks.layer import Layer
from fastppo.model.generate.pool import pages_for
from fastppo.model.network import Request
from fastppo.reference.attention import AttentionShape
from fastppo.reference.paged_attention import PAGE


def bytes_a_token(shape: AttentionShape, dtype: torch.dtype) -> int:
    """In one layer."""
    return 2 * shape.kv_heads * shape.head_dim * (2 if shape.half_kv else dtype.itemsize)


def default_budget(device: torch.device) -> int:
    return free_memory(device) // 2


def _lengths(request: Request) -> list[int]:
    """A reply's last token is never read."""
    return [len(x) + limit - 1 for x, limit in zip(request.prompts, request.limits, strict=True)]


def longest_row(request: Request) -> int:
    """In pages."""
    return pages_for(max(_lengths(request)))


def pages_wanted(request: Request) -> int:
    """With this many, no row waits for memory."""
    distinct = {(request.owner(row), tuple(x)) for row, x in enumerate(request.prompts)}
    prompts = sum(len(prompt) // PAGE for _, prompt in distinct)
    own = [
        pages_for(length) - (len(prompt) - 1) // PAGE
        for prompt, length in zip(request.prompts, _lengths(request), strict=True)
    ]
    in_flight = sorted(own)[-request.most_rows :]
    return min(prompts + sum(in_flight), len(in_flight) * longest_row(request))


def pages_allowed(
    request: Request, layers: Sequence[Layer], dtype: torch.dtype, held: int = 0
) -> int:
    """Raises unless the longest row fits alone. `held` pages, from the last call, count as free."""
    page_bytes = Counter[torch.device]()
    for layer in layers:
        page_bytes[layer.device] += PAGE * bytes_a_token(layer.shape, dtype)
    if request.cache_bytes is None:
        allowed = min(default_budget(device) // size for device, size in page_bytes.items())
        allowed = max(allowed + held // 2, held)
    else:
        allowed = request.cache_bytes // page_bytes.total()
    if allowed < longest_row(request):
        needed, given = (x * page_bytes.total() / 1e9 for x in (longest_row(request), allowed))
        raise InputError(
            f"a prompt and its reply need {needed:.3g} GB of KV cache for "
            f"{max(_lengths(request)) + 1} tokens, but the budget is {given:.3g}; "
            "shorten them, or raise kv_cache_gb"
        )
    return allowed
