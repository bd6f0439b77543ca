"""The model that users hold: one network, its adapters by name, and its tokenizer."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastppo import hub, ranks
from fastppo.errors import InputError, check_type, warn_once
from fastppo.files import Files, write_files
from fastppo.memory import keep_freed_memory
from fastppo.model.adapters.adapter import DEFAULT_RANK, Adapter, HeadKind, new_head
from fastppo.model.adapters.full import FullAdapter
from fastppo.model.device_map import MaxMemory, check_arguments, spread
from fastppo.model.families import Blueprint, NetworkChoice
from fastppo.model.generate.loop import ReplyLoop
from fastppo.model.generate.routing import generate_routed
from fastppo.model.generate.sampling import Generation, Sampling, Turns, request_for, uniforms
from fastppo.model.io import full_format, new_lora, peft_format, pretrained, saved
from fastppo.model.io.base_files import BaseFiles
from fastppo.model.io.checkpoint import Checkpoint
from fastppo.model.network import Network
from fastppo.model.parity import checked_blueprint
from fastppo.model.placement import QUANTISED, Base, KVDtype, Placement, resolve_device
from fastppo.model.prefix import Prefix
from fastppo.model.scoring import AdapterOutput, Layout, score
from fastppo.model.sizes import without_weights
from fastppo.ops.multi_lora_linear import Activations
from fastppo.text import Prompt, Stops, Text, Variables, load_tokenizer
from fastppo.text.tokens import as_prompts, token_list

if TYPE_CHECKING:
    from peft import LoraConfig

REFERENCE = "reference"
"""The one name that needs no adapter: until one is loaded under it, it is the bare base."""


class MultiAdapterModel(nn.Module):
    """A frozen base and its LoRA adapters. An adapter is an argument of a call, never a mode."""

    def __init__(
        self,
        name: str,
        config: PretrainedConfig,
        checkpoint: Checkpoint,
        placement: Placement,
        tokenizer: PreTrainedTokenizerBase | None,
        revision: str | None = None,
        generation: Mapping[str, Any] | None = None,
        blueprint: Blueprint | None = None,
    ) -> None:
        """Use `from_pretrained` or `from_config`."""
        super().__init__()
        self.name = name
        self.revision = revision
        self._generation = dict(generation or {})
        self.config = config
        self.blueprint = blueprint or checked_blueprint(config, "auto", placement.on_cpu_kernels)
        self.placement = placement = self.blueprint.suit(placement)
        self.network = self.blueprint.build(checkpoint, placement)
        self._corners = checkpoint.corners
        if placement.base == "nf4":
            warn_once(
                "an nf4 base is unpacked for each product: it saves memory, and is slower than int8"
            )
        if placement.device.type == "cpu":
            keep_freed_memory()
        self.adapters: dict[str, Adapter] = {}
        self.tokenizer = tokenizer
        listed_ends = self.blueprint.end_tokens, self._generation.get("eos_token_id")
        self.text = Text(tokenizer, name, listed_ends, self.blueprint.continues_text)
        self.base_files = BaseFiles(config, self.text)
        self.context = self.blueprint.context
        rows = self.network.vocab
        self.vocab_size = min(rows, self.text.size or rows)
        self.end_tokens = [token for token in self.text.end_tokens if token < rows]

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        base: Base = "int8",
        *,
        device: torch.device | str | None = None,
        activations: Activations | None = None,
        backend: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device_map: Literal["auto"] | None = None,
        max_memory: MaxMemory | None = None,
        revision: str | None = None,
        kv_dtype: KVDtype | None = "auto",
        network: NetworkChoice = "auto",
        trust_remote_code: bool = False,
    ) -> "MultiAdapterModel":
        """Loads a model from the Hugging Face Hub or a folder, onto this rank's device.

        On the CPU an int8 base multiplies int8 activations, unless `activations` is "float".
        `device_map` spreads the layers over all cards, or over those that `max_memory` names.
        `revision` is a branch, a tag or a commit on the Hub.
        With int8 activations, keys and values are float16, in training too: see `kv_dtype`.
        `network` is the fused decoder, or the generic one on transformers' modules; "auto" is the
        first where it can be. `trust_remote_code` lets a model that transformers lacks run its own.
        """
        check_type("name", name, str | os.PathLike, "a name on the Hub or a folder")
        name = os.fspath(name)
        check_arguments(device_map, max_memory, device)
        placement = Placement(base, resolve_device(device), activations, backend, kv_dtype=kv_dtype)
        with hub.loading(name, revision):
            config = pretrained.load_config(name, revision, trust_remote_code)
        # These refuse an unsupported model before its weights are downloaded.
        blueprint = checked_blueprint(config, network, placement.on_cpu_kernels)
        pretrained.check_quantisation(config, base)
        with hub.loading(name, revision):
            placement = spread(placement, blueprint, max_memory) if device_map else placement
            if of_the_base := tokenizer is None:
                tokenizer = load_tokenizer(name, revision, trust_remote_code)
            checkpoint = blueprint.named(pretrained.open_checkpoint(name, revision, config))
            generation = pretrained.generation_settings(name, revision)
        model = cls(
            name,
            config,
            checkpoint,
            placement,
            tokenizer,
            revision,
            generation,
            blueprint,
        )
        model.base_files.found_in(name, revision, with_tokenizer=of_the_base)
        return model

    @classmethod
    def from_config(
        cls,
        config: PretrainedConfig,
        base: Base = "int8",
        *,
        seed: int = 0,
        device: torch.device | str | None = None,
        activations: Activations | None = None,
        backend: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        network: NetworkChoice = "auto",
    ) -> "MultiAdapterModel":
        """A model with random weights, from a transformers config: for benchmarks and tests."""
        check_type("config", config, PretrainedConfig, "a config of transformers")
        placement = Placement(base, resolve_device(device), activations, backend)
        blueprint = checked_blueprint(config, network, placement.on_cpu_kernels)
        shapes = dict(without_weights(blueprint).named_parameters())  # tied ones once
        checkpoint = Checkpoint.random(shapes, seed, placement.device)
        name = f"a random {config.model_type}"
        return cls(name, config, checkpoint, placement, tokenizer, blueprint=blueprint)

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def base(self) -> str:
        return self.placement.base

    @property
    def origin(self) -> peft_format.Origin:
        return peft_format.Origin(
            self.name,
            self.base,
            self.network.fingerprint,
            self.revision,
            self._corners,
            self.blueprint.kind,
            self.network.state_scale,
        )

    @property
    def decodes_as_it_scores(self) -> bool:
        """Whether the log-probs and values of `generate` are those that training will compute."""
        if self.placement.backend != "invariant":
            return self.placement.on_cpu_kernels and self.network.decodes_as_it_scores
        fixed = self.network.decodes_as_it_scores and self.blueprint.continues_text
        if not fixed:
            warn_once(f"{self.name} attends with torch, so even the invariant backend is not exact")
        return fixed

    @property
    def generation_settings(self) -> dict[str, Any]:
        """The checkpoint's, with every token that ends a reply here. Only saving uses them."""
        listed = token_list(self._generation.get("eos_token_id"))
        if set(listed) >= set(self.end_tokens):
            return dict(self._generation)
        return self._generation | {"eos_token_id": list(dict.fromkeys(listed + self.end_tokens))}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MultiAdapterModel":
        probe = torch.empty(0, device=self.device)
        if (fn(probe).device, fn(probe).dtype) != (probe.device, probe.dtype):
            raise InputError("the base cannot move or change dtype; pass device= and base= at load")
        return self

    def sibling(self) -> "MultiAdapterModel":
        """Another model on this same base, with no adapters yet. It takes no more memory."""
        other = copy.copy(self)
        other._modules = {x: y for x, y in self._modules.items() if not isinstance(y, Adapter)}
        other.adapters = {}
        return other

    def add_adapter(
        self,
        name: str,
        rank: "int | Literal['all-linear'] | LoraConfig" = DEFAULT_RANK,
        *,
        alpha: float | None = None,
        targets: str | Sequence[str] | None = None,
        head: HeadKind | None = None,
        seed: int | None = None,
        lora: bool = True,
    ) -> Adapter:
        """A trainable adapter that starts as no change. head="score" makes a reward model.

        `alpha` defaults to twice the rank, and `targets` to every linear but the output head,
        routers and experts, which is "all-linear". PEFT's `LoraConfig` can stand for all three.
        Without `lora` it is a float32 copy of the whole base, and every weight of it is trained.
        """
        check_type("name", name, str, 'a text, as in add_adapter("policy", config)')
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        if not lora:
            if (rank, alpha, targets, head or "value") != (DEFAULT_RANK, None, None, "value"):
                raise InputError(
                    "without LoRA an adapter is a whole policy; drop its other options"
                )
            if self.base in QUANTISED:
                raise InputError(
                    f"full fine-tuning starts from the base, which {self.base} has rounded; "
                    "use the base float32 or bfloat16"
                )
            return self._register(name, self._whole_copy())
        model_type = self.blueprint.text_config.model_type
        pairs = new_lora.pairs_for(self.network, model_type, rank, alpha, targets, generator)
        kind = head or ("score" if getattr(rank, "task_type", None) == "SEQ_CLS" else "value")
        weight = new_head(self.network.width, kind, generator).to(self.device)
        adapter = Adapter(self.network.place(pairs), kind, weight, torch.zeros(()))
        return self._register(name, adapter)

    def _whole_copy(self) -> FullAdapter:
        weight = new_head(self.network.width, "value", None).to(self.device)
        return FullAdapter(self.network, "value", weight, torch.zeros(()))

    def load_adapter(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        trainable: bool = False,
        any_base: bool = False,
    ) -> Adapter:
        """Loads a PEFT LoRA folder, or a fully trained model that `save_adapter` wrote.

        A run's folder stands for its last policy.
        `any_base` accepts one made for another model of this shape.
        """
        check_type("folder", folder, str | os.PathLike, "the path of a saved adapter")
        path = saved.adapter_in(Path(folder))
        adapter: Adapter
        if peft_format.read_settings(path)[1].get("full"):
            adapter = self._whole_copy()
            full_format.read_into(adapter, path)
        else:
            adapter = peft_format.read_adapter(path, self.network, self.origin)
        saved.check_whole(path)
        peft_format.check_origin(path, adapter, self.origin, any_base)
        adapter.calibration = peft_format.calibration_in(path)
        return self._register(name, adapter.requires_grad_(trainable))

    def copy_adapter(
        self, source: str, name: str, *, trainable: bool = True, head: HeadKind | None = None
    ) -> Adapter:
        """A new adapter that starts as `source`. head="critic" makes a critic of a reward model."""
        copied = self.adapter(source).copy(head)
        if head == "critic" and (units := self.adapter(source).calibration):  # those of rewards
            copied.head_weight.data /= units.spread
            copied.head_bias.data = units.apply(copied.head_bias.data)
        return self._register(name, copied.requires_grad_(trainable))

    def save_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Rank 0 writes a folder for `load_adapter` and PEFT; without LoRA, for transformers."""
        check_type("folder", folder, str | os.PathLike, "a path")
        files = self.adapter_files(self.adapter(name))
        if ranks.first():
            write_files(Path(folder), files)

    def adapter_files(self, adapter: Adapter) -> Files:
        """What `save_adapter` writes, by file name."""
        if isinstance(adapter, FullAdapter):
            files = full_format.model_files(
                adapter, self.origin, self.blueprint, self.generation_settings, self.base_files
            )
        else:
            files = peft_format.adapter_files(adapter, self.origin, self.blueprint)
            if adapter.kind == "value":
                files = {**self.base_files.of_an_adapter(), **files}
        if adapter.kind == "value" and self.base_files.own_tokenizer:
            files = saved.with_notes(files, own_tokenizer=True)
        return saved.with_checksums(files)

    def _register(self, name: str, adapter: Adapter) -> Adapter:
        if adapter.kind not in get_args(HeadKind):
            raise InputError(f"head is {adapter.kind!r}, but must be one of {get_args(HeadKind)}")
        if name in self.adapters:
            raise InputError(f"there is already an adapter named {name!r}; choose another name")
        self.adapters[name] = self._modules[f"adapters.{name}"] = adapter
        return adapter

    def adapter(self, name: str) -> Adapter:
        if name not in self.adapters:
            raise InputError(
                f"there is no adapter named {name!r}, only {list(self.adapters)}; "
                "call add_adapter or load_adapter first"
            )
        return self.adapters[name]

    def _routed(self, name: str | None) -> Adapter | None:
        if name is None or (name == REFERENCE and name not in self.adapters):
            return None
        return self.adapter(name)

    def _check_tokens(self, tokens: Tensor, longest: int) -> None:
        rows = self.network.vocab
        if len(outside := tokens[(tokens < 0) | (tokens >= rows)]):
            raise InputError(
                f"token id {int(outside[0])} is outside the vocabulary of {rows}; "
                "use this model's tokenizer, and mask any padding"
            )
        if longest > self.context:
            raise InputError(
                f"a sequence needs {longest} tokens, but {self.name} has a context of "
                f"{self.context}; shorten the prompt or the reply"
            )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        adapters: str | Sequence[str] = ("policy",),
        *,
        output_mask: Tensor | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
        token_scores: bool = False,
        gradient_checkpointing: bool = False,
        reply_start: int | None = None,
        targets: Tensor | None = None,
        prefix: Prefix | None = None,
    ) -> dict[str, AdapterOutput]:
        """Runs input_ids [batch, length] under each of `adapters`, in one pass over the base.

        `output_mask` [batch, length] marks the tokens whose outputs are needed; the others give 0
        and skip the head. Inputs may stay on the CPU, which spares a GPU the wait.
        `reply_start` is the column at which replies begin: earlier tokens give 0 too, and are what
        an encoder reads. `targets` takes the place of `input_ids` as the tokens that are scored.
        Tokens that rows begin with alike are computed once; with `prefix` the trainers carry that
        across their micro-batches.
        """
        check_type("input_ids", input_ids, Tensor, "a tensor, [batch, length]")
        names = [adapters] if isinstance(adapters, str) else list(adapters)
        if not names:
            raise InputError("adapters is empty; name at least one")
        layout = Layout(
            input_ids, attention_mask, output_mask, token_scores, reply_start, prefix, targets
        )
        self._check_tokens(layout.packed.tokens, max(layout.packed.lengths.tolist(), default=0))
        routed = [self._routed(name) for name in names]
        outputs = score(self.network, layout, routed, temperature, entropy, gradient_checkpointing)
        return dict(zip(names, outputs, strict=True))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: str | Sequence[str | None] | None = "policy",
        max_new_tokens: int | Sequence[int] = 64,
        *,
        min_new_tokens: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: Sequence[str] = (),
        seed: int | Sequence[int] | None = None,
        batch_size: int = 64,
        kv_cache_gb: float | None = None,
        chat_template_kwargs: Variables | None = None,
        min_p: float = 0.0,
        turns: Turns | None = None,
    ) -> Generation:
        """Samples a reply to each prompt: text, a conversation, or token ids without padding.

        One prompt by itself is a batch of one.
        Each row has its own random stream, from `seed` and its index, or from its entry in a list
        of seeds. A reply ends at an end token, or with the token that completes a `stop` string.
        `adapter` and `max_new_tokens` may each be a list, with one for each row.
        `batch_size` bounds the rows in flight, and `kv_cache_gb` their cache, by default to half of
        the free memory. Neither changes a reply.
        `chat_template_kwargs`, which may hold "tools", go to the template of each conversation.
        A `temperature` of 0 is greedy. `turns` lets a reply go on after its end, as with tools.
        """
        given = as_prompts(prompts)
        routed = self._policies(adapter, len(given))
        ids = [self.text.encode(prompt, chat_template_kwargs) for prompt in given]
        if not ids or not all(ids) or batch_size < 1:
            raise InputError(
                "generate needs prompts of at least one token, and a batch_size above 0"
            )
        request = request_for(ids, max_new_tokens, batch_size, kv_cache_gb)
        sampling = Sampling(max(request.limits), min_new_tokens, temperature, top_k, top_p, min_p)
        flat = torch.tensor([token for row in ids for token in row])
        self._check_tokens(flat, max(map(operator.add, map(len, ids), request.limits)))

        stops = Stops(self.text, [stop] if isinstance(stop, str) else stop)

        def new_loop(network: Network, adapters: Sequence[Adapter | None]) -> ReplyLoop:
            ends = self.end_tokens
            return ReplyLoop(network, adapters, sampling, ends, self.vocab_size, stops, turns)

        uniform = uniforms(seed, len(ids), sampling.max_new_tokens)
        if isinstance(seed, Sequence):
            request = request._replace(seeds=seed)
        return generate_routed(self.network, routed, new_loop, request, uniform)

    def _policies(
        self, given: str | Sequence[str | None] | None, rows: int
    ) -> list[Adapter | None]:
        check_type("adapter", given, Iterable | None, "a name, or a list with one for each prompt")
        names = [given] * rows if given is None or isinstance(given, str) else list(given)
        if len(names) != rows:
            raise InputError(
                f"there are {len(names)} adapters for {rows} prompts; give one, or one for each"
            )
        adapters = list(map(self._routed, names))
        for name, adapter in zip(names, adapters, strict=True):
            if adapter is not None and adapter.kind != "value":
                raise InputError(f"{name!r} has a {adapter.kind} head; generate with a policy")
        return adapters
