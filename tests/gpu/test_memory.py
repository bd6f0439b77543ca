"""The estimate behind --dry-run, against every tensor that a step allocates."""

import pytest
import torch
import transformers
from gpu.meta_card import Allocations, Waits

import fastppo
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.config.model import Lora
from fastppo.model.sizes import Sizes
from fastppo.train.objectives.experience import Experience


def llama(width, inner, layers, heads, vocab):
    return transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=32768,
        dtype=torch.bfloat16,
    )


def measure(model, config, prompt, reply):
    """The peaks of scoring and of an update's passes, for 8 replies to one prompt."""
    model.add_adapter("trained")
    trainer = fastppo.PPOTrainer(model, config, policy="trained")
    replies = [[3 + row] * reply for row in range(8)]
    rollout = fastppo.Rollout.from_tokens([[5] * prompt] * 8, replies, list(range(8)))
    with Allocations(model.device) as scoring:
        rollout = trainer.scorer.completed(rollout, "trained")
    signals = fastppo.Signals.of(rollout, rollout.scores, 0.1, None)
    batch = Experience.joining(rollout, signals, trainer.objective.advantages(signals), None)
    with Allocations(model.device) as training:
        trainer.learner.backward(batch)
    return scoring.peak, training.peak


def grpo(**options):
    sizes = {"group_size": 8, "batch_size": 8, "mini_batch_size": 8}
    return fastppo.PPOConfig(algorithm="grpo", **sizes, **options)


@pytest.mark.parametrize(
    ("layers", "prompt", "reply", "checkpointing"),
    [
        pytest.param(32, 19000, 1000, True, marks=pytest.mark.slow),
        pytest.param(4, 1000, 19000, True, marks=pytest.mark.slow),
        pytest.param(4, 2000, 1000, False, marks=pytest.mark.slow),
        (2, 200, 200, False),
        (2, 200, 200, True),
    ],
)
def test_the_estimate_of_a_cards_passes(on_meta, monkeypatch, layers, prompt, reply, checkpointing):
    """An 8B Llama at a sixteenth of its width, on a card to scale."""
    monkeypatch.setattr("fastppo.ops.head.GPU_CHUNK_SHARE", 1 / 32 / 16)
    monkeypatch.setattr(fastppo.memory, "IDLE_SHARE", fastppo.memory.IDLE_SHARE * layers / 32 / 16)
    model = on_meta(config=llama(256, 896, layers, 4, 8016))
    config = grpo(gradient_checkpointing=checkpointing)
    with Waits():
        scoring, training = measure(model, config, prompt, reply)
    estimate = Estimate(Sizes(model.config, "int8", model.device), Lora(), config)
    passes = estimate.passes(prompt + reply, prompt)
    gradients = sum(x.nbytes for x in model.adapter("trained").parameters())
    assert 0.97 < passes.training / (training - gradients) < 1.3
    assert 0.97 < passes.scoring(2) / scoring < 1.3


def test_8_replies_of_an_8b_model_at_20000_tokens_fit_in_24_gb():
    sizes = Sizes(llama(4096, 14336, 32, 32, 128256), "int8", torch.device("cuda"))
    estimate = Estimate(sizes, Lora(), grpo(gradient_checkpointing=True))
    for prompt in (19000, 10000, 1000):
        parts = estimate.memory(20000, cached=prompt + 8 * (20000 - prompt), shared=prompt)
        assert sum(parts.values()) < 24e9
