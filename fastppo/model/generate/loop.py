"""Continuous batching: each step draws a token for every row in flight, and a row that ends gives
its place to one that waits. Log-probs and values are recorded on the way. With `Turns`, a row that
has ended may come back with more tokens.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastppo.backends import kernels_for
from fastppo.errors import InputError
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.blocks.batch import to_device
from fastppo.model.generate.draw import TokenDrawing
from fastppo.model.generate.sampling import Generation, Sampling, Turns
from fastppo.model.network import Decoding, Drawn, Network, Request
from fastppo.ops.multi_lora_linear import is_gpu
from fastppo.text import Stops

_CHECK_STEPS = 8
"""Steps between looks for stop strings, which means decoding, and on a GPU for end tokens too,
which means waiting for it. Rows run a little past their end, and are cut after."""
_FAILED = -1
"""What a GPU's sampler gives for a row that it cannot draw from."""


@dataclass
class _Reply:
    row: int
    prompt: list[int]
    limit: int
    owner: int
    length: int = 0
    tokens: list[int] = field(default_factory=list)
    """Those that the host has read, up to the reply's end."""
    ended: bool = False
    earlier: list[bool] = field(default_factory=list)
    """For each token before the present turn, whether it was drawn."""

    @property
    def turn(self) -> tuple[list[int], list[int]]:
        """What precedes the present turn, and the turn."""
        start = len(self.earlier)
        return self.prompt + self.tokens[:start], self.tokens[start:]

    @property
    def sampled(self) -> list[bool]:
        return self.earlier + [True] * (len(self.tokens) - len(self.earlier))

    def go_on(self, following: list[int]) -> None:
        self.earlier = self.sampled + [False] * len(following)
        self.tokens = self.tokens + following
        self.length = len(self.tokens)
        self.ended = False


@dataclass(frozen=True)
class _Draw:
    """One step's results, on the device."""

    replies: list[_Reply]
    places: list[int]
    """In a flattened [rows, max_new_tokens]."""
    tokens: Tensor
    logprobs: Tensor
    values: Tensor


class ReplyLoop:
    """Serves one request."""

    def __init__(
        self,
        network: Network,
        adapters: Sequence[Adapter | None],
        sampling: Sampling,
        end_tokens: Sequence[int],
        vocab_size: int,
        stops: Stops,
        turns: Turns | None = None,
    ) -> None:
        self.network = network
        self.adapters = tuple(adapters)
        self.sampling = sampling
        self.end_tokens = end_tokens
        self.stops = stops
        self.turns = turns
        self._between_turns: dict[int, _Reply] = {}
        self._drawing = TokenDrawing(
            network, self.adapters, sampling, tuple(end_tokens), vocab_size
        )
        self._on_gpu = is_gpu(kernels_for("attention", network.head.backend, network.embedding))
        self._draws: list[_Draw] = []
        self._draws_read = 0

    @torch.no_grad()
    def generate(self, request: Request, uniform: Tensor) -> Generation:
        if len(self.adapters) == 1:
            decoding = self.network.decoding(self.adapters[0], request)
        else:
            decoding = self.network.joint_decoding(self.adapters, request)
        owners = map(request.owner, count())
        replies = list(map(_Reply, count(), request.prompts, request.limits, owners))
        # In this order, rows that share pages are neighbours.
        waiting = deque(sorted(replies, key=lambda reply: (reply.owner, reply.prompt)))
        live: list[_Reply] = []
        drawn: list[Drawn] = []
        while waiting or live or self._between_turns:
            self._take_back(waiting, wait=not waiting and not live)
            if not waiting and not live:
                continue
            if candidates := list(islice(waiting, request.most_rows - len(live))):
                started = decoding.start({x.row: x.prompt + x.tokens for x in candidates})
                if joining := [waiting.popleft() for _ in range(len(started))]:
                    drawing, numbers = self._to_draw(joining, uniform)
                    drawn.append(drawing(started, numbers))
                    live = live + joining
            tokens = self._record(live, drawn, uniform.shape[1])
            self._look_for_ends(live)
            going = self._keep_going(decoding, live, waiting)
            if len(going) < len(live):
                tokens = tokens[to_device(torch.tensor(going, dtype=torch.int64), tokens.device)]
                live = [live[index] for index in going]
            drawn = []
            if live:
                rows, to_draw = [reply.row for reply in live], self._to_draw(live, uniform)
                drawn.append(decoding.step_and_draw(rows, tokens.clamp_min(0), *to_draw))
        decoding.finish()
        self._read()
        return self._result(replies, uniform.shape)

    def _take_back(self, waiting: deque[_Reply], wait: bool) -> None:
        """They go first, while the cache still holds their pages."""
        if self.turns and self._between_turns:
            for row, following in self.turns.collect(wait).items():
                reply = self._between_turns.pop(row)
                if following:
                    reply.go_on(following)
                    waiting.appendleft(reply)

    def _to_draw(self, replies: list[_Reply], uniform: Tensor) -> tuple[TokenDrawing, Tensor]:
        """How these replies' next tokens are drawn, and the numbers that it takes."""
        places = [reply.row * uniform.shape[1] + reply.length for reply in replies]
        short = [reply.length < self.sampling.min_new_tokens for reply in replies]
        facts = uniform.new_tensor([short, [reply.owner for reply in replies]])
        numbers = torch.stack([uniform.view(-1)[places], *facts], 1)
        drawing = self._drawing
        if any(short):
            drawing = replace(drawing, too_short="all" if all(short) else "some")
        return drawing, to_device(numbers, self.network.device)

    def _record(self, live: list[_Reply], parts: list[Drawn], width: int) -> Tensor:
        """Returns the tokens. All is copied, since the next step may overwrite the parts."""
        tokens, logprobs, values = map(torch.cat, zip(*parts, strict=True))
        places = [reply.row * width + reply.length for reply in live]
        self._draws.append(_Draw(live, places, tokens, logprobs, values))
        for reply in live:
            reply.length += 1
        return tokens

    def _look_for_ends(self, live: list[_Reply]) -> None:
        due = len(self._draws) % _CHECK_STEPS == 0
        may_end = any(reply.length > self.sampling.min_new_tokens for reply in live)
        if not self._on_gpu or (due and (may_end or self.stops.strings)):
            self._read()
        if due and self.stops.strings:
            for reply in live:
                reply.ended = reply.ended or self.stops.found(*reply.turn)

    def _read(self) -> None:
        """Brings the tokens that were drawn to the host."""
        unread = self._draws[self._draws_read :]
        self._draws_read = len(self._draws)
        tokens = torch.cat([draw.tokens for draw in unread]).tolist() if unread else []
        for reply, token in zip((x for draw in unread for x in draw.replies), tokens, strict=True):
            if not reply.ended:
                reply.tokens.append(token)
                reply.ended = token == _FAILED or token in self.end_tokens

    def _keep_going(
        self, decoding: Decoding, live: list[_Reply], waiting: deque[_Reply]
    ) -> list[int]:
        """Indices into `live`. If the cache is full, the newest rows wait, and are read again."""
        going = []
        for index, reply in enumerate(live):
            if reply.ended or reply.length == reply.limit:
                self._hand_over(decoding, reply)
                decoding.release(reply.row)
            else:
                going.append(index)
        while not decoding.make_room([live[index].row for index in going]):
            self._read()
            reply = live[going.pop()]
            if reply.ended:
                self._hand_over(decoding, reply)
            else:
                waiting.appendleft(reply)
            decoding.release(reply.row)
        return going

    def _hand_over(self, decoding: Decoding, reply: _Reply) -> None:
        if self.turns is None:
            return
        self._read()
        self._cut(reply)
        if reply.ended:
            decoding.remember(reply.row, reply.prompt + reply.tokens)
            self._between_turns[reply.row] = reply
            turn = reply.turn[1]
            before = (reply.prompt + reply.tokens)[: -len(turn)]
            self.turns.submit(reply.row, before, turn, reply.limit - len(reply.tokens))

    def _cut(self, reply: _Reply) -> None:
        """Drops what was drawn past a stop string."""
        before, turn = reply.turn
        if turn[-1] == _FAILED:
            turn = turn[:-1]
            if not self.stops.found(before, turn):
                raise InputError("a row of logits holds NaN or +inf, or leaves no token to draw")
        turn = self.stops.cut(before, turn)
        reply.tokens[len(reply.earlier) :] = turn
        reply.ended = turn[-1] in self.end_tokens or self.stops.found(before, turn)

    def _result(self, replies: list[_Reply], shape: torch.Size) -> Generation:
        device = self.network.device
        text = self.stops.text
        for reply in replies:
            self._cut(reply)
        prompts = [reply.prompt for reply in replies]
        finals = [reply.tokens for reply in replies]
        sampled = [reply.sampled for reply in replies]
        kept = to_device(pad_sequence(list(map(torch.tensor, sampled)), batch_first=True), device)

        # A row that ran past a turn's end drew at some places twice. The later draw counts.
        places = np.concatenate([draw.places for draw in self._draws])
        latest = np.zeros(shape.numel(), np.int64)
        np.maximum.at(latest, places, np.arange(len(places)))
        sources = to_device(torch.from_numpy(latest).view(shape)[:, : kept.shape[1]], device)

        def by_row(parts: list[Tensor]) -> Tensor:
            return torch.where(kept, torch.cat(parts)[sources], 0)

        return Generation(
            prompt_ids=prompts,
            reply_ids=finals,
            logprobs=by_row([draw.logprobs for draw in self._draws]),
            values=by_row([draw.values for draw in self._draws]),
            replies=list(map(text.decode_reply, prompts, finals)) if text.available else None,
            ended=[reply.ended for reply in replies],
            sampled=sampled if self.turns else None,
        )
