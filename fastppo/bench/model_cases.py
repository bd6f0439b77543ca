"""Whole models: the one pass, generation and training steps. Both sides load the same weights."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fastppo.bench import group_step as grouped
from fastppo.bench import trl_group_step, trl_iteration
from fastppo.bench.workload import OURS, Cost, Outputs, Setup, Work, Workload, peer_module
from fastppo.model import MultiAdapterModel
from fastppo.train import PPOConfig, PPOTrainer

_ADAPTERS = ("policy", "reference", "reward")


def _folder(setup: Setup) -> Path:
    """Holds the base, and an adapter for each of the three roles."""
    folder = Path(setup.scratch.name)
    if "model" not in setup.shared:
        config = transformers.AutoConfig.for_model(**setup.preset.config)
        with setup.device:
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        base.save_pretrained(folder / "base")
        del base
        model = MultiAdapterModel.from_pretrained(
            folder / "base", device=setup.device, backend=setup.backend
        )
        for name in _ADAPTERS:
            adapter = model.add_adapter(
                name, targets=setup.preset.targets, head="score" if name == "reward" else "value"
            )
            for weight in (adapter.head_weight, *(pair.up for pair in adapter.pairs.values())):
                torch.nn.init.normal_(weight, std=0.01)
            adapter.requires_grad_(name == "policy")
            model.save_adapter(name, folder / name)
        setup.shared["model"] = model
    return folder


def _ours(setup: Setup) -> MultiAdapterModel:
    _folder(setup)
    model = setup.shared["model"]
    assert isinstance(model, MultiAdapterModel)
    return model


def _peft(setup: Setup, precision: str, adapters: tuple[str, ...]) -> Any:
    peft = peer_module("peft")
    folder = _folder(setup)
    options: dict[str, Any] = {"dtype": getattr(torch, precision.removeprefix("int8 + "))}
    if precision.startswith("int8"):
        peer_module("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", device_map=str(setup.device), **options
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # In the base's own dtype, which is the peer's faster choice.
        model = peft.PeftModel.from_pretrained(
            base, folder / "policy", "policy", autocast_adapter_dtype=False
        )
        for name in adapters[1:]:
            model.load_adapter(folder / name, name, autocast_adapter_dtype=False)
    return model.eval()


def _prompts(setup: Setup, rows: int, length: int) -> Tensor:
    vocab = setup.preset.config.get("vocab_size", setup.preset.vocab)
    return torch.randint(10, vocab - 10, (rows, length))


def _costs(model: MultiAdapterModel, layer_tokens: int, head_tokens: int, reads: int = 1) -> Cost:
    """Every product at the int8 rate on a CPU, and every weight read `reads` times."""
    layers = sum(out * width for out, width in model.network.shapes.values())
    head = model.network.embedding.numel()
    return Cost(
        bytes=reads * (layers + 2 * head),
        operations=2 * (layers * layer_tokens + head * head_tokens),
        product=torch.int8 if model.device.type == "cpu" else torch.bfloat16,
    )


def one_pass(setup: Setup) -> Iterator[Workload]:
    model = _ours(setup)
    ids = _prompts(setup, 8 if setup.full else 2, setup.size(128, 128))
    on_device = ids.to(setup.device)
    head = model.adapters["reward"].head_weight

    @torch.no_grad()
    def ours() -> Outputs:
        out = model(ids, adapters=_ADAPTERS)
        return out["policy"].logprobs, out["reference"].logprobs, out["reward"].scores

    def theirs(precision: str, mixed: bool) -> Work:
        peft = _peft(setup, precision, _ADAPTERS)
        body = peft.get_base_model().base_model
        lm_head = peft.get_base_model().get_output_embeddings()

        def passes() -> list[Tensor]:
            if mixed:
                names = [name for name in _ADAPTERS for _ in ids]
                with peft.base_model._enable_peft_forward_hooks(adapter_names=names):
                    return body(on_device.repeat(3, 1), use_cache=False)[0].chunk(3)
            hiddens = []
            for name in _ADAPTERS:
                peft.set_adapter(name)
                hiddens.append(body(on_device, use_cache=False)[0])
            return hiddens

        @torch.no_grad()
        def call() -> Outputs:
            *hiddens, for_reward = passes()
            logp = (lm_head(hidden[:, :-1]).float().log_softmax(-1) for hidden in hiddens)
            chosen = [x.gather(-1, on_device[:, 1:, None])[..., 0] for x in logp]
            return *chosen, for_reward[:, -1].float() @ head

        return call

    contenders = {OURS: lambda: ours}
    precisions = [f"int8 + {name}" for name in setup.floats()]
    if setup.full:
        precisions.append(setup.floats()[0])
    for precision in precisions:
        contenders[f"PEFT, three passes, {precision}"] = partial(theirs, precision, False)
    contenders[f"PEFT, adapter_names, {precisions[0]}"] = partial(theirs, precisions[0], True)
    costs = _costs(model, 3 * ids.numel(), 2 * ids.numel())
    # Without their means, which would hide a wrong adapter behind log(vocab).
    yield Workload(
        "3 adapters, {} x {}".format(*ids.shape),
        contenders,
        tolerance=0.2,
        comparable=lambda outputs: [x - x.mean() for x in outputs[:2]],
        cost=costs,
    )


def generate(setup: Setup) -> Iterator[Workload]:
    model = _ours(setup)
    length = setup.size(16, 64)
    ids = _prompts(setup, 16, length)
    lengths = {"max_new_tokens": length, "min_new_tokens": length}

    def ours() -> Outputs:
        out = model.generate(ids, **lengths)  # type: ignore[arg-type]
        return torch.tensor(out.reply_ids), out.logprobs

    def theirs(precision: str) -> Work:
        peft = _peft(setup, precision, _ADAPTERS[:1])
        inputs = ids.to(setup.device)
        options = {"do_sample": True, "top_k": 0, "pad_token_id": 0, **lengths}
        options |= {"return_dict_in_generate": True, "output_logits": True}

        def call() -> Any:  # transformers gives a tuple of logits, one for each step
            out = peft.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)
            return out.sequences[:, length:], out.logits[:2]

        return call

    @torch.no_grad()
    def residual(outputs: Any) -> Outputs:
        """Draws differ, so each side's first log-probs are divided by what we score its tokens."""
        tokens, reported = outputs[0][:, :2].cpu(), outputs[1]
        if not isinstance(reported, Tensor):
            logp = torch.stack(reported, 1).float().log_softmax(-1).cpu()
            reported = logp.gather(-1, tokens[..., None])[..., 0]
        scored = model(torch.cat([ids, tokens], 1))["policy"].logprobs[:, -2:]
        return (reported[:, :2].cpu() - scored.cpu()).exp(), torch.tensor(outputs[0].shape)

    peers = {f"transformers + PEFT, {name}": partial(theirs, name) for name in setup.floats()}
    costs = _costs(model, 2 * ids.numel() - 16, ids.numel(), reads=length)
    label = f"16 x ({length} + {length} new)"
    yield Workload(
        label, {OURS: lambda: ours, **peers}, tolerance=0.1, comparable=residual, cost=costs
    )


def group_step(setup: Setup) -> Iterator[Workload]:
    """With long prompts, and then with long replies."""
    model = _ours(setup)
    tasks = grouped.GroupTask(), grouped.LONG_REPLIES
    if not setup.full:
        tasks = grouped.GroupTask(2, 4, 32, 32, 16, 16), grouped.GroupTask(1, 4, 8, 8, 48, 48)

    def ours(task: grouped.GroupTask) -> Work:
        step = grouped.build(model, task)
        return lambda: torch.tensor(step())

    def trl(task: grouped.GroupTask, precision: str) -> Work:
        step = trl_group_step.build(str(_folder(setup) / "base"), precision, task, setup.device)
        return lambda: torch.tensor(step())

    for task in tasks:
        peers = {f"TRL 1.20, {name}": partial(trl, task, name) for name in setup.floats()}
        # Each distinct token goes forward once, and backward once.
        cost = _costs(model, 2 * task.distinct_tokens, 2 * sum(task.lengths), reads=task.longest)
        yield Workload(task.label, {OURS: partial(ours, task), **peers}, cost=cost)


def iteration(setup: Setup) -> Iterator[Workload]:
    model = _ours(setup)
    rows = 16 if setup.full else 4
    length = setup.size(32, 64)

    def ours() -> Work:
        config = PPOConfig(batch_size=rows, max_new_tokens=length, min_new_tokens=length)
        if "trained" not in model.adapters:
            model.copy_adapter("policy", "trained")
        trainer = PPOTrainer(model, config, policy="trained")

        def call() -> Tensor:
            row = trainer.step(trainer.rollout(list(_prompts(setup, rows, length))))
            return torch.tensor(row["tokens/responses_len_mean"])

        return call

    def trl(precision: str) -> Work:
        base = str(_folder(setup) / "base")
        step = trl_iteration.build(
            base, precision, setup.preset.targets, rows, length, setup.device
        )
        return lambda: torch.tensor(step(_prompts(setup, rows, length)))

    # Layers: generation, two scoring passes, then two epochs forward and backward. The head serves
    # replies only, and not the reward.
    tokens = 2 * rows * length
    yield Workload(
        f"{rows} x ({length} + {length} new), 2 epochs",
        {OURS: ours} | {f"TRL 0.11, {name}": partial(trl, name) for name in setup.floats()},
        cost=_costs(model, 7 * tokens, 3 * tokens, reads=length),
    )
