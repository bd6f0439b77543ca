"""Samples on an inference server that speaks vLLM's API: token ids in, ids and log-probs out."""

import copy
import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from fastppo.config.defaults import JobTraits, settled
from fastppo.config.training import PPOConfig
from fastppo.errors import InputError, log, warn_once
from fastppo.model import MultiAdapterModel
from fastppo.text import Stops
from fastppo.train.batching.prompts import PromptLimits, PromptRow
from fastppo.train.rollout import Rollout
from fastppo.train.samplers.connection import Connection, ServerError
from fastppo.train.samplers.sampler import Sampler
from fastppo.train.samplers.served_adapters import ServedAdapters

T = TypeVar("T")
TIMEOUT, RETRIES = 600.0, 5
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_COMPLETIONS = "/v1/completions"
_BANNED = -100  # the lowest logit_bias
_MOST_BANNED = 1024  # vLLM has room for no more
_WITHOUT_LORA = {"gpt2": "GPT-2", "falcon": "Falcon"}


class _ServedReply(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    ended: bool


class ServerSampler(Sampler):
    """Replies come from the server at `url`, which is given the adapter whenever that has changed.

    The server reads adapters from `folder`, by the same path; None is a temporary folder, for a
    server on this machine. A request has `timeout` seconds. A lost connection or a server's error
    is tried again `retries` times, with waits that double from a second.
    """

    adds_columns = False

    def __init__(
        self,
        model: MultiAdapterModel,
        config: PPOConfig,
        url: str,
        *,
        folder: str | os.PathLike[str] | None = None,
        timeout: float = TIMEOUT,
        retries: int = RETRIES,
    ) -> None:
        if not timeout > 0 or retries < 0:
            raise InputError(
                f"timeout is {timeout} and retries {retries}; give a timeout above 0, "
                "and 0 or more retries"
            )
        if family := _WITHOUT_LORA.get(model.config.model_type):
            raise InputError(
                f"vLLM has no LoRA for {family}; drop the sampler, or use another model"
            )
        self.model = model
        self.config = config = settled(config, JobTraits.on(model))
        self.sampling = config.sampling
        self.retries = retries
        self.limits = PromptLimits.of(config, model.context)
        self._stops = Stops(model.text, config.stop)
        self._server = Connection(url, timeout)
        base, self.context = self._patiently(self._base)
        self._processed = self._patiently(lambda: self._reports_processed(base))
        self._adapters = ServedAdapters(self._server, base, folder)
        if not config.importance_cap:
            warn_once(
                "the server's log-probs differ from the trainer's, and without importance_cap "
                "that is logged but not corrected; set it to 2, say"
            )

    def close(self) -> None:
        """Takes our adapters off the server and the disk. Python's exit does so too."""
        self._adapters.close()

    def at(self, temperature: float | None = None, min_p: float | None = None) -> "ServerSampler":
        """The same sampler with other settings, for evaluation. A temperature of 0 is greedy."""
        given = {"temperature": temperature, "min_p": min_p}
        changes: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        other = copy.copy(self)
        other.sampling = replace(self.sampling, **changes)
        return other

    def sample(self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int]) -> Rollout:
        text = self.model.text
        ids = [self.limits.encode(text, row) for row in prompts]
        replies: dict[int, _ServedReply] = {}

        def fill_in() -> None:
            try:
                name = self._adapters.publish(self.model, adapter)
                self._complete_all(name, ids, seeds, replies)
            except ServerError:
                self._adapters.doubt()  # the server may be back with none of them
                raise

        self._patiently(fill_in)
        tokens, logprobs, ended = zip(*(replies[row] for row in range(len(ids))), strict=True)
        reported = logprobs if self._comparable() else None
        rollout = Rollout.from_tokens(ids, tokens, logprobs=reported, ended=ended)
        if text.available:
            rollout.prompts = [self.limits.render(text, row) for row in prompts]
            rollout.replies = list(map(text.decode_reply, ids, tokens))
        return rollout

    def _comparable(self) -> bool:
        """Whether the server's log-probs are those that the scorer means."""
        sampling = self.sampling
        is_cut = sampling.top_k or sampling.top_p < 1 or sampling.min_p or sampling.min_new_tokens
        if sampling.temperature == self.config.temperature and not (is_cut and self._processed):
            return True
        if sampling == self.config.sampling:
            warn_once(
                "the server renormalises its log-probs after top_k, top_p, min_p and "
                "min_new_tokens, so with those there is no sampler_gap and no importance weight"
            )
        return False

    def _patiently(self, work: Callable[[], T]) -> T:
        retry = 0
        while True:
            try:
                return work()
            except ServerError as error:
                if not error.passing:
                    raise
                if retry == self.retries:
                    raise ServerError(
                        f"{error}, after {retry + 1} tries; see that the server is running"
                    ) from error
                wait = min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT)
                log.warning("%s; trying again in %g s", error, wait)
            time.sleep(wait)
            retry += 1

    def _complete_all(
        self,
        name: str,
        prompts: list[list[int]],
        seeds: Sequence[int],
        replies: dict[int, _ServedReply],
    ) -> None:
        """Adds the rows that `replies` lacks. Each is a request, since each has its own seed."""
        settings = self._settings() | {"model": name}
        lacking = (row for row in range(len(prompts)) if row not in replies)
        bodies = {row: settings | {"prompt": prompts[row], "seed": seeds[row]} for row in lacking}
        served: dict[int, _ServedReply] = {}

        def take(row: int, answer: bytes) -> None:
            served[row] = self._read(answer, self.sampling.max_new_tokens)

        try:
            self._server.ask_all(_COMPLETIONS, bodies, take, self.config.rows_in_flight)
        except ServerError as error:
            error.passing |= error.status == 404  # a restart has lost the adapter
            raise
        finally:
            replies |= {row: self._trimmed(prompts[row], x) for row, x in list(served.items())}

    def _settings(self) -> dict[str, Any]:
        """All are given: the server would fill a gap from the model's generation config."""
        sampling, model = self.sampling, self.model
        unused_rows = range(model.vocab_size, len(model.network.embedding))[:_MOST_BANNED]
        return {
            "max_tokens": sampling.max_new_tokens,
            "min_tokens": sampling.min_new_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(map(str, unused_rows), _BANNED) or None,
            "ignore_eos": True,  # its own idea of the end tokens
            "stop_token_ids": list(model.end_tokens),
            "stop": list(self.config.stop),
            "skip_special_tokens": False,  # a stop string may hold one
            "logprobs": 0,
            "return_token_ids": True,
        }

    def _read(self, answer: bytes, most: int) -> _ServedReply:
        try:
            (choice,) = json.loads(answer)["choices"]
            reason = choice["finish_reason"]
            if reason not in ("stop", "length"):
                message = f"{self._server.root} broke off a reply ({str(reason)[:40]!r})"
                raise ServerError(message, passing=True)
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            usable = 0 < len(ids) == len(logprobs) <= most
            rows = len(self.model.network.embedding)
            usable &= all(type(x) is int and 0 <= x < rows for x in ids)
            usable &= all(-1e9 < x <= 1e-3 for x in logprobs)
        except (ValueError, KeyError, TypeError):
            usable = False
        if not usable:
            raise ServerError(
                f"{self._server.root} did not answer with token ids of {self.model.name} and "
                "their log-probs; serve that model with vLLM, and --logprobs-mode "
                "processed_logprobs"
            )
        if reason == "length" and len(ids) < most:
            raise ServerError(
                f"{self._server.root} cut a reply at {len(ids)} of {most} tokens; raise its "
                "--max-model-len, or lower max_prompt_tokens or max_new_tokens"
            )
        return _ServedReply(ids, list(map(float, logprobs)), reason == "stop")

    def _trimmed(self, prompt: list[int], reply: _ServedReply) -> _ServedReply:
        """The server may run past a stop string, which it finds in its own decoding."""
        if not self._stops.found(prompt, reply.ids):
            return reply
        ids = self._stops.cut(prompt, reply.ids)
        return _ServedReply(ids, reply.logprobs[: len(ids)], True)

    def _base(self) -> tuple[str, int | None]:
        """Its name on the server, and the most tokens that it takes there."""
        answer = self._server.ask("/v1/models")
        try:
            card = next(x for x in json.loads(answer)["data"] if not x.get("parent"))
            name, source = str(card["id"]), str(card.get("root") or card["id"])
            context = int(card.get("max_model_len") or 0) or None
        except (ValueError, KeyError, TypeError, AttributeError, StopIteration):
            raise ServerError(
                f"{self._server.root}/v1/models lists no model; give the URL of a vLLM server"
            ) from None
        if PurePath(self.model.name).name not in (PurePath(name).name, PurePath(source).name):
            warn_once(
                f"the server runs {source!r}, and the trainer {self.model.name!r}; "
                "if they are not the same weights, ppo/policy/sampler_gap will be large"
            )
        return name, context

    def _reports_processed(self, base: str) -> bool:
        """By default vLLM reports log-probs from before the temperature. With one token left to
        choose from, those from after it are 0. Any setting that it refuses shows here, too."""
        probe = {"model": base, "prompt": [0], "max_tokens": 1, "min_tokens": 0, "top_k": 1}
        answer = self._server.ask(_COMPLETIONS, self._settings() | probe)
        processed = self._read(answer, 1).logprobs[0] >= -1e-6
        if self.config.temperature != 1 and not processed:
            raise InputError(
                f"temperature is {self.config.temperature}, but the server's log-probs ignore it; "
                "start the server with --logprobs-mode processed_logprobs"
            )
        return processed
