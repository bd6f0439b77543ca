"""The model on the GPU kernels against the CPU's: on a card, or else in Triton's interpreter."""

from unittest import mock

import pytest
import stand_ins
import tiny
import torch
from torch.testing import assert_close

import fastppo
from fastppo.backends import TRITON, flash
from fastppo.check import CASES, quick_check, run_case
from fastppo.model.generate import graphs, loop, paged
from fastppo.ops import gpu_attention
from fastppo.weights import HalfWeight

pytestmark = pytest.mark.gpu
ON_CPU = {"device": "cpu", "backend": "cpu", "activations": "float"}
FAMILIES = ["gpt2", "mistral", "qwen3", "gemma2", "gpt_neox", "gptj", "falcon-7b", "opt-350m"]
FAMILIES += ["olmo2", "granite"]


@pytest.fixture
def placed(monkeypatch):
    if not TRITON.interpreted:
        yield {"device": "cuda"}
        return
    library = stand_ins.flash_attention()
    monkeypatch.setattr(flash, "is_available", lambda device: True)
    monkeypatch.setattr(graphs, "capture", stand_ins.capture)
    yield {"device": "cpu", "backend": "triton"}
    library._destroy()


def load(folder, base, options, targets=None):
    """The same adapter on any device."""
    model = fastppo.MultiAdapterModel.from_pretrained(folder, base, **options)
    generator = torch.Generator().manual_seed(0)
    for weight in model.add_adapter("policy", rank=3, targets=targets, seed=0).parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator).to(model.device)
    return model


def distance(actual, expected):
    return float((actual.cpu() - expected).norm() / expected.norm())


def first_moments(trainer):
    """After one update, they are in proportion to its gradient."""
    state = trainer.optimizer.state().items()
    return torch.cat([x.flatten() for key, x in state if key.endswith("exp_avg")])


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shallow")
    return tiny.save(folder, num_hidden_layers=1, hidden_size=32, intermediate_size=48)


@pytest.mark.parametrize(("base", "limit"), [("float32", 1e-4), ("int8", 3e-2)])
def test_a_ppo_step_matches_the_cpu_backend(placed, shallow, base, limit):
    prompts, replies = tiny.random_rows(4, 2, 3), tiny.random_rows(3, 5, 1)
    config = fastppo.PPOConfig(batch_size=3, mini_batch_size=3, epochs=1, learning_rate=1e-2)
    rows, gradients, changes = [], [], []
    for options in (placed, ON_CPU):
        model = load(shallow, base, options)
        trainer = fastppo.PPOTrainer(model, config)
        weights = list(model.adapter("policy").parameters())
        before = torch.cat([x.detach().flatten() for x in weights])
        rows.append(trainer.step(fastppo.Rollout.from_tokens(prompts, replies, [1.0, -2.0, 0.5])))
        changes.append(torch.cat([x.detach().flatten() for x in weights]) - before)
        gradients.append(first_moments(trainer))
    assert distance(*gradients) < limit
    # Adam's first change is a gradient's sign, which rounding flips where that is near 0.
    assert distance(*changes) < 10 * limit
    assert rows[0]["ppo/policy/first_ratio_error"] < limit
    for key in ("ppo/loss/value", "ppo/grad_norm", "objective/entropy", "ppo/returns/mean"):
        assert rows[0][key] == pytest.approx(rows[1][key], rel=limit), key


@pytest.mark.parametrize(
    ("variant", "base", "limit", "pass_tokens", "pasts"),
    [("llama", "int8", 3e-2, 100, False), ("qwen3", "float32", 1e-4, 6, True)],
)
def test_a_grpo_step_with_shared_prefixes_matches_the_cpu_backend(
    placed, tmp_path, monkeypatch, variant, base, limit, pass_tokens, pasts
):
    """In one pass, or in several after the system turn. With one layer its queries go unused."""
    folder = tiny.save(tmp_path, variant, num_hidden_layers=2, hidden_size=32, intermediate_size=48)
    system, *questions = tiny.random_rows(17, 2, 1)
    prompts = [[*system, 3 + i, *x] for i, x in enumerate(questions) for _ in range(2)]
    rollout = prompts, tiny.random_rows(3, 2, 1, 3), [1.0, -2.0, 0.5, 0.0]
    config = fastppo.PPOConfig(
        algorithm="grpo",
        group_size=2,
        batch_size=4,
        mini_batch_size=4,
        epochs=1,
        micro_batch_tokens=pass_tokens,
    )
    attend = mock.Mock(wraps=gpu_attention.attention)
    monkeypatch.setattr(gpu_attention, "attention", attend)
    rows, gradients = [], []
    for options in (placed, ON_CPU):
        trainer = fastppo.PPOTrainer(
            load(folder, base, options, ["q_proj", "k_proj", "v_proj"]), config
        )
        rows.append(trainer.step(fastppo.Rollout.from_tokens(*rollout)))
        gradients.append(first_moments(trainer))
    calls = [call.args for call in attend.call_args_list]
    assert any(forest.cu_seqlens is None for _, _, forest, *_ in calls)
    assert any(past is not None for *_, past in calls) == pasts
    assert distance(*gradients) < limit
    assert rows[0]["ppo/policy/first_ratio_error"] < limit
    for key in ("ppo/grad_norm", "objective/entropy"):
        assert rows[0][key] == pytest.approx(rows[1][key], rel=limit), key


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_family_generates_as_the_cpu_scores(placed, tmp_path, variant):
    folder = tiny.save(tmp_path, variant, num_hidden_layers=1, hidden_size=32)
    model = fastppo.MultiAdapterModel.from_pretrained(folder, **placed)
    assert model.network.head.weight.data.dtype == torch.float16
    out = model.generate(tiny.random_rows(8), None, 2, min_new_tokens=2, seed=0)
    ids = torch.tensor([out.prompt_ids[0] + out.reply_ids[0]])
    exact = fastppo.MultiAdapterModel.from_pretrained(folder, **ON_CPU)
    expected = exact(ids, adapters="reference")["reference"].logprobs[:, -2:]
    assert_close(out.logprobs.cpu(), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize(("base", "limit"), [("float32", 1e-4), ("int8", 4e-2)])
def test_a_mixture_with_lora_on_its_experts_matches_the_cpu_backend(placed, tmp_path, base, limit):
    """Every expert is chosen in half precision, where a near tie could go the other way."""
    sizes = {"num_experts": 3, "num_experts_per_tok": 2 if base == "float32" else 3}
    folder = tiny.save(tmp_path, "qwen3_moe", num_hidden_layers=1, hidden_size=32, **sizes)
    targets = ["gate.weight", "gate_up_proj", "down_proj"]
    models = [load(folder, base, options, targets) for options in (placed, ON_CPU)]
    out = models[0].generate(tiny.random_rows(6), "policy", 2, min_new_tokens=2, seed=0)
    ids = torch.tensor([out.prompt_ids[0] + out.reply_ids[0]])
    gradients = []
    for model in models:
        logp = model(ids, adapters=("reference", "policy"))["policy"].logprobs
        assert distance(out.logprobs, logp[:, -2:].detach().cpu()) < limit / 4
        logp.sum().backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.adapter("policy").factors]))
    assert distance(*gradients) < limit


def test_a_small_upstream_survives_a_float16_head(placed):
    head = HalfWeight(torch.randn(50, 16)).to(placed["device"])
    hidden = torch.randn(3, 16, device=head.device, requires_grad=True)
    inputs = hidden, head, torch.arange(3, device=head.device)
    for op in (fastppo.linear_logprobs, fastppo.linear_logprobs_and_entropy):
        outputs = (sum(op(*inputs, backend=name)).sum() for name in ("triton", "reference"))
        actual, expected = (torch.autograd.grad(1e-9 * y, hidden)[0] for y in outputs)
        assert distance(actual, expected.cpu()) < 5e-3


def test_checkpointing_keeps_the_gradients(placed, tmp_path):
    folder = tiny.save(tmp_path, "gemma2", num_hidden_layers=1)
    ids, gradients = torch.tensor(tiny.random_rows(8)), []
    for options, recompute in ((placed, True), (ON_CPU, False)):
        model = load(folder, "int8", options, ["k_proj"])
        model(ids, gradient_checkpointing=recompute)["policy"].logprobs.sum().backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.adapter("policy").factors]))
    assert distance(*gradients) < 3e-2


def test_graphs_have_the_bits_of_plain_steps_and_outlive_a_call(placed, shallow, monkeypatch):
    """The batch shrinks and grows, and a row takes a new page between two replays of one graph."""
    monkeypatch.setattr("fastppo.ops.arguments.can_inspect", lambda tensor: False)  # as on a card
    monkeypatch.setattr(graphs, "SMALLEST_BUCKET", 2)
    real, captures = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or real(*args))
    model = load(shallow, "int8", placed, ["v_proj"])
    model.end_tokens = []
    prompts = [[3 + row, *rest] for row, rest in enumerate(tiny.random_rows(30, 1, 2, 1, 1, 2))]

    def compare(*args, **options):
        outputs = []
        for graphed in (False, True):
            monkeypatch.setattr(paged, "takes_graphs", lambda decoder, graphed=graphed: graphed)
            outputs.append(model.generate(*args, batch_size=4, **options))
        assert outputs[0].reply_ids == outputs[1].reply_ids
        assert torch.equal(outputs[0].logprobs, outputs[1].logprobs)
        assert torch.equal(outputs[0].values, outputs[1].values)

    compare(prompts, "policy", [5, 2, 2, 3, 2, 2], seed=0)
    assert len(captures) == 2
    for weight in model.adapter("policy").parameters():  # as an update does
        weight.data *= 3
    compare(prompts[1:3], "policy", 2, seed=1)
    assert len(captures) == 2
    compare(prompts[1:2], "policy", 2, seed=1, temperature=0.5)
    compare(prompts[1:2], None, 2, seed=1)
    assert len(captures) == 4


def test_rows_of_several_adapters_decode_in_graphs(placed, shallow, monkeypatch):
    """Rows join out of their adapters' order, and one adapter runs out of rows."""
    monkeypatch.setattr("fastppo.ops.arguments.can_inspect", lambda tensor: False)  # as on a card
    monkeypatch.setattr(graphs, "SMALLEST_BUCKET", 4)
    monkeypatch.setattr(paged, "takes_graphs", lambda decoder: decoder.head.backend != "cpu")
    real, captures = graphs.capture, []
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or real(*args))
    request = tiny.random_rows(2, 1, 3, 2), ["policy", None, "policy", None], [4, 2, 3, 2]
    actual, expected = (
        load(shallow, "float32", x, ["v_proj"]).generate(*request, seed=0, batch_size=3)
        for x in (placed, ON_CPU)
    )
    assert actual.reply_ids == expected.reply_ids
    assert_close(actual.logprobs.cpu(), expected.logprobs, rtol=0, atol=1e-4)
    assert_close(actual.values.cpu(), expected.values, rtol=0, atol=1e-4)
    assert 1 <= len(captures) <= 2


def test_shared_pages_and_chunks_generate_as_the_cpu_does(placed, shallow, monkeypatch):
    monkeypatch.setattr(paged, "GPU_CHUNK_TOKENS", 23)
    system, first, second = tiny.random_rows(33, 2, 4)
    prompts = [system + first, system + second] * 2
    actual, expected = (
        load(shallow, "float32", x, ["v_proj"]).generate(prompts, "policy", 2, seed=0, batch_size=3)
        for x in (placed, ON_CPU)
    )
    assert actual.reply_ids == expected.reply_ids
    assert_close(actual.logprobs.cpu(), expected.logprobs, rtol=0, atol=1e-4)


def test_rows_that_run_past_their_end_are_cut(placed, shallow, monkeypatch):
    monkeypatch.setattr(loop, "_CHECK_STEPS", 2)
    model, exact = (load(shallow, "float32", x, ["v_proj"]) for x in (placed, ON_CPU))
    settings = tiny.random_rows(3, 1, 2), "policy", 4
    drawn = exact.generate(*settings, seed=0).reply_ids
    model.end_tokens = exact.end_tokens = [drawn[0][0], drawn[2][2]]
    actual, expected = (x.generate(*settings, seed=0) for x in (model, exact))
    assert [len(reply) for reply in expected.reply_ids] == [1, 4, 3]
    assert (actual.reply_ids, actual.ended) == (expected.reply_ids, expected.ended)
    assert_close(actual.logprobs.cpu(), expected.logprobs, rtol=0, atol=1e-4)
    assert_close(actual.values.cpu(), expected.values, rtol=0, atol=1e-4)


def test_nan_logits_stop_generation_with_the_cause(placed, shallow, monkeypatch):
    monkeypatch.setattr("fastppo.ops.arguments.can_inspect", lambda tensor: False)  # as on a card
    model = fastppo.MultiAdapterModel.from_pretrained(shallow, **placed)
    model.network.final_norm.weight[0] = torch.nan
    with pytest.raises(fastppo.InputError, match="NaN"):
        model.generate([[3]], None, 2)


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("packed-bfloat16", True),
        ("packed-window-bfloat16", True),
        ("forest-bfloat16", False),
        ("interleaved-float32", False),
    ],
)
def test_flash_takes_only_half_precision_that_shares_nothing(placed, monkeypatch, name, whole):
    monkeypatch.setattr(flash, "packed", mock.Mock(wraps=flash.packed))
    case = next(case for case in CASES if case.id == f"attention-{name}")
    assert run_case(case, "triton", placed["device"]).passed
    assert flash.packed.called == whole


@pytest.mark.parametrize(
    ("variant", "pass_tokens"), [("llama", 100), ("gemma2", 9), ("mixtral", 100)]
)
def test_the_invariant_backend_has_a_first_ratio_of_exactly_1(
    placed, tmp_path, variant, pass_tokens
):
    """Replies cross a page's end. The prompt is in their pass, or is a past."""
    folder = tiny.save(tmp_path, variant, num_hidden_layers=2, hidden_size=32, intermediate_size=48)
    model = load(folder, "int8", placed | {"backend": "invariant"}, ["v_proj", "o_proj"])
    model.end_tokens = []
    sizes = {"group_size": 2, "batch_size": 2, "mini_batch_size": 2, "max_new_tokens": 4}
    config = fastppo.PPOConfig(
        algorithm="grpo",
        epochs=1,
        kl_coef=0,
        temperature=0.9,
        micro_batch_tokens=pass_tokens,
        **sizes,
    )
    trainer = fastppo.PPOTrainer(model, config)
    rollout = trainer.sampler.sample(tiny.random_rows(30) * 2, "policy", [0, 1])
    rollout.scores = torch.tensor([0.0, 1.0], device=model.device)
    assert rollout.logprobs is not None
    row = trainer.step(rollout)
    assert row["ppo/policy/first_ratio_error"] == 0
    assert row["ppo/grad_norm"] > 0


def test_the_quick_check_passes_quietly(placed, caplog):
    quick_check(**placed)
    assert not caplog.text
