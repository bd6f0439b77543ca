"""Tokens that rows share are computed once, and that changes no result."""

import random
from dataclasses import replace

import peft_parity
import pytest
import tiny
import torch
from torch.testing import assert_close

import fastppo
from fastppo import InputError, MultiAdapterModel, PPOConfig, PPOTrainer, Rollout
from fastppo.model.decoder import Decoder
from fastppo.model.generate import paged
from fastppo.train.batching import memory
from fastppo.train.batching.sequences import Sequences

VARIANTS = ["llama", "gemma2", "gpt2", "mistral", "opt-350m", "gpt_neox"]


def draw_forest(draw):
    """Prompts that branch off one another anywhere, with equal ones among them."""

    def tokens(most):
        return [draw.randrange(3, 60) for _ in range(draw.randint(1, most))]

    prompts = [tokens(70)]
    for _ in range(draw.randint(5, 9)):
        other = draw.choice(prompts)
        start = other[: draw.choice([0, len(other), draw.randint(0, len(other))])]
        prompts.append(other if draw.random() < 0.3 else (start + tokens(60))[:200])
    return prompts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("long")
    return {x: tiny.save(home / x, x, max_position_embeddings=256) for x in VARIANTS}


@pytest.fixture
def embedded(monkeypatch):
    """The tokens of each pass."""
    sizes, real = [], Decoder.embed

    def counted(decoder, kernels, batch):
        sizes.append(len(batch.tokens))
        return real(decoder, kernels, batch)

    monkeypatch.setattr(Decoder, "embed", counted)
    return sizes


def in_passes(model, sequences, config, weights):
    """(the policy's log-probs, the gradient of both adapters' weighted outputs)."""
    model.zero_grad()
    logp = torch.zeros_like(weights)
    for micro in sequences.plan(config, model).of_all_rows():
        recompute = config.gradient_checkpointing
        out = sequences.take(micro).run(
            model, ["policy", "critic"], gradient_checkpointing=recompute
        )
        ((out["policy"].logprobs + out["critic"].values) * weights[micro.rows]).sum().backward()
        logp[micro.rows] = out["policy"].logprobs.detach()
    return logp, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("seed", range(12))
def test_a_row_has_the_same_bits_alone_and_in_any_forest(folders, monkeypatch, seed):
    draw, base = random.Random(seed), "int8" if seed < 6 else "float32"
    model = MultiAdapterModel.from_pretrained(
        folders[VARIANTS[seed % 6]], base, kv_dtype="float16" if seed % 4 == 1 else "float32"
    )
    tiny.randomise(model.add_adapter("policy", **{"lora": False} if seed > 9 else {"rank": 4}))
    tiny.randomise(model.add_adapter("critic", rank=3, head="critic"))
    prompts = draw_forest(draw)
    limits = [draw.randint(1, 40) for _ in prompts]
    monkeypatch.setattr(paged, "_CHUNK_TOKENS", draw.choice([19, 512]))
    out = model.generate(prompts, "policy", limits, seed=seed, batch_size=draw.choice([3, 64]))
    sequences, weights = Sequences.of(prompts, out.reply_ids), torch.randn(out.logprobs.shape)

    gradients = []
    for row in range(len(prompts)):
        own = slice(row, row + 1)
        logp, gradient = in_passes(model, sequences[own], PPOConfig(), weights[own])
        assert torch.equal(logp, out.logprobs[own])
        gradients.append(gradient)
    unshared = sum(gradients)
    for most in (draw.randint(1, 120), 10_000):
        config = PPOConfig(micro_batch_tokens=most, gradient_checkpointing=draw.random() < 0.5)
        logp, gradient = in_passes(model, sequences, config, weights)
        assert torch.equal(logp, out.logprobs)
        # An int8 backward rounds each token's gradient, which is now a sum over its rows.
        assert (gradient - unshared).norm() < (2e-2 if base == "int8" else 1e-5) * unshared.norm()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_last_pass_without_outputs_still_carries_the_prefixes_gradient(llama, backend):
    model = MultiAdapterModel.from_pretrained(llama, "float32", backend=backend)
    tiny.randomise(model.add_adapter("policy"))
    tiny.randomise(model.add_adapter("critic", head="critic"))
    sequences = Sequences.of(tiny.random_rows(30) * 2, [[5, 6], [7, 8]], [[1, 1], [0, 0]])
    whole, split = (
        in_passes(model, sequences, PPOConfig(micro_batch_tokens=most), torch.ones(2, 2))[1]
        for most in (1000, 1)
    )
    assert (whole - split).norm() < 1e-5 * whole.norm()


def test_an_adapter_with_lora_on_the_embedding_gets_its_prefixes_gradient(llama, tmp_path):
    theirs = peft_parity.adapted(
        peft_parity.causal(llama), target_modules=["embed_tokens", "v_proj"]
    )
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    model = MultiAdapterModel.from_pretrained(llama, "float32")
    model.load_adapter("policy", tmp_path, trainable=True)
    tiny.randomise(model.add_adapter("critic", head="critic"))
    sequences, weights = groups().sequences(), torch.randn(8, 6)
    whole, split = (
        in_passes(model, sequences, PPOConfig(micro_batch_tokens=most), weights)[1]
        for most in (1000, 10)
    )
    assert (whole - split).norm() < 1e-5 * whole.norm()


def groups(scores=range(8)):
    """Two prompts of 20 + 20 tokens, each with four replies of 6."""
    system, *questions = tiny.random_rows(20, 19, 19)
    prompts = [[*system, 3 + i, *x] for i, x in enumerate(questions) for _ in range(4)]
    replies = [[10 + i, *x] for i, x in enumerate(tiny.random_rows(*[5] * 8))]
    return Rollout.from_tokens(prompts, replies, list(scores))


GROUPS = {"algorithm": "grpo", "batch_size": 8, "group_size": 4}


@pytest.mark.parametrize(("most", "repeated"), [(1000, 0), (30, 0), (1, 6)])
def test_each_distinct_token_is_computed_once(model, embedded, most, repeated):
    """Each pass has its own copy of a prompt's last token, which predicts its replies' first.

    A reply's last token predicts nothing.
    """
    trainer = PPOTrainer(model, PPOConfig(**GROUPS, micro_batch_tokens=most))
    rollout = trainer.scorer.whole(groups(), "policy")
    distinct = 20 + 2 * 20 + 8 * 5 + repeated
    assert sum(embedded) == 2 * distinct
    embedded.clear()
    assert trainer.step(rollout)["ppo/policy/first_ratio_error"] == 0
    assert sum(embedded) == distinct
    assert max(embedded) <= max(most, 20)


def test_a_prompt_too_long_for_the_memory_is_refused_before_any_work(model, embedded, monkeypatch):
    prompts, config = ["good", "w1 " * 70], PPOConfig(steps=1, batch_size=2, max_new_tokens=4)
    with pytest.raises(InputError, match=r"prompt 1 has 71 tokens.* the 65 .*raise kv_cache_gb"):
        PPOTrainer(model, replace(config, kv_cache_gb=64 * 192e-9 + 1e-9)).train(prompts)
    monkeypatch.setattr(memory, "free_memory", lambda device: 150_000)
    with pytest.raises(InputError, match=r"prompt 1 has 71 tokens.*gradient_checkpointing on"):
        PPOTrainer(model, config).train(prompts)
    assert embedded == []
    assert PPOTrainer(model, replace(config, gradient_checkpointing=True)).train(prompts)


def test_a_pair_and_a_system_turn_are_shared(model, embedded):
    model.adapter("reward").requires_grad_()
    system = "w1 " * 30
    rows = [{"prompt": f"{system} w{i}", "chosen": " good", "rejected": " bad"} for i in range(4)]
    trainer = fastppo.RewardTrainer(
        model, fastppo.RewardConfig(micro_batch_tokens=10, junk=(), epochs=1)
    )
    trainer.step(trainer.encode(rows))
    assert embedded == [1 + 30, 2 * 5, 2 * 5]


def test_without_a_kl_term_the_reference_reads_a_few_replies(model, embedded):
    rollout = groups()
    whole = PPOTrainer(model, PPOConfig(**GROUPS)).scorer.whole(rollout.take(range(4)), "policy")
    expected = (whole.logprobs - whole.ref_logprobs).sum(1).mean().item()
    embedded.clear()
    row = PPOTrainer(model, PPOConfig(**GROUPS, kl_coef=0)).step(rollout)
    assert embedded == [100, 40 + 4 * 5, 100]
    assert row["objective/kl"] == pytest.approx(expected, abs=1e-5)


def test_a_flat_group_takes_no_pass_and_the_gradient_is_the_same(llama, embedded):
    moments, last = [], []
    for target_kl in (None, 1e9):  # which needs every row's statistics
        torch.manual_seed(0)
        model = MultiAdapterModel.from_pretrained(llama, "float32")
        tiny.randomise(model.add_adapter("policy"))
        trainer = PPOTrainer(model, PPOConfig(**GROUPS, kl_coef=0, target_kl=target_kl))
        trainer.step(groups([1, 1, 1, 1, 0, 1, 2, 3]))
        moments.append([x for key, x in trainer.optimizer.state().items() if key.endswith("avg")])
        last.append(embedded[-1])
    assert last == [40 + 4 * 5, 100]
    assert_close(*moments, rtol=1e-4, atol=1e-8)
