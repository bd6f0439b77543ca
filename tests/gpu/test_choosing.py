"""Real trials and a real step, with faults planted. The interpreter stands in for a card."""

from types import SimpleNamespace

import pytest
import stand_ins
import tiny
import torch

import fastppo
from fastppo.backends import CPU, TRITON, VENDOR, choices_on, flash
from fastppo.check import trials

pytestmark = pytest.mark.skipif(not TRITON.interpreted, reason="see test_without_a_card.py")
DEVICE = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Makes the CPU a card. Time passes there only in a kernel that moves the clock on."""
    clock = SimpleNamespace(now=0.0)
    library = stand_ins.flash_attention()
    monkeypatch.setenv("FASTPPO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(flash, "is_available", lambda device: True)
    monkeypatch.setattr(CPU, "device_type", "none")
    for backend in (TRITON, VENDOR):
        monkeypatch.setattr(backend, "device_type", "cpu")
    monkeypatch.setattr(trials, "now", lambda device: clock.now)
    monkeypatch.setattr(trials, "REPEATS", 1)
    yield clock
    choices_on.cache_clear()
    library._destroy()


def new_trainer(folder, **options):
    model = fastppo.MultiAdapterModel.from_pretrained(folder, device="cpu", **options)
    torch.manual_seed(0)
    tiny.randomise(model.add_adapter("policy", rank=3, targets=["v_proj", "down_proj"], seed=0))
    config = fastppo.PPOConfig(
        batch_size=2, mini_batch_size=2, epochs=1, gradient_checkpointing=True
    )
    return fastppo.PPOTrainer(model, config)


def gradient(trainer):
    trainer.step(fastppo.Rollout.from_tokens([[5, 6, 7], [5, 6]], [[8, 9], [3, 4, 5]], [1.0, -2.0]))
    state = trainer.optimizer.state().items()
    return torch.cat([x.flatten() for key, x in state if key.endswith("exp_avg")])


def test_wrong_raising_and_slow_kernels_are_passed_over(clock, monkeypatch, tmp_path, caplog):
    kernels = TRITON.kernels
    norm, linear = kernels.norm, kernels.linear

    def refuse(*args, **options):
        raise RuntimeError("out of resources: shared memory")

    def slow(x, weight, transposed, *args, **options):
        clock.now += transposed
        linear(x, weight, transposed, *args, **options)

    monkeypatch.setattr(kernels, "norm", lambda *args: norm(*args) or args[-1].mul_(1.1))
    monkeypatch.setattr(kernels, "attention_backward", refuse)
    monkeypatch.setattr(kernels, "linear", slow)
    folder = tiny.save(tmp_path, num_hidden_layers=1, hidden_size=32, intermediate_size=48)
    cpu_trainer = new_trainer(folder, backend="cpu", activations="float")
    expected = gradient(cpu_trainer)
    trainer = new_trainer(folder)
    at_the_start = choices_on(DEVICE).made()
    assert (gradient(trainer) - expected).norm() < 3e-2 * expected.norm()

    said = sorted(x for x in caplog.messages if x.startswith("passing over"))
    assert len(said) == 3, said
    assert "triton for attention" in said[0]
    assert "out of resources" in said[0]
    assert "triton for norm" in said[1]
    assert "times the tolerance" in said[1]
    assert "for multi_lora_linear (backward" in said[2]
    assert "as long as torch" in said[2]

    state = trainer.state_dict()
    made = state["kernels"]
    assert (made["norm"], made["attention"], made["activation"]) == ("reference", "torch", "triton")
    shaped = {question: name for question, name in made.items() if "(" in question}
    assert shaped.keys() <= at_the_start.keys()
    for question, name in shaped.items():
        ours = question.startswith(("paged", "multi")) and "(backward" not in question
        assert name.startswith("triton/") == ours, question
    assert {"flash", "triton/16 splits", "triton/decoding"} <= set(shaped.values())

    # A new process reads the file, and the run's own choice stands over it.
    choices_on.cache_clear()
    monkeypatch.setattr(trials, "trial", None)
    question = next(x for x in shaped if x.startswith("multi_lora_linear (pass"))
    resumed = new_trainer(folder)
    resumed.load_state_dict(state | {"kernels": made | {question: "torch"}})
    gradient(resumed)
    assert choices_on(DEVICE).made() == made | {question: "torch"}


@pytest.mark.parametrize("name", ["linear", "attention", "paged_attention"])
def test_a_fault_at_one_shape_alone_is_found(clock, monkeypatch, caplog, name):
    """The table's rows pass, since only a shape's trial names a tile."""
    real = getattr(TRITON.kernels, name)

    def faulty(*args, **options):
        real(*args, **options)
        if options:
            args[-2 if name == "attention" else -1][-1] *= 1.5

    monkeypatch.setattr(TRITON.kernels, name, faulty)
    config = tiny.config(num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    model = fastppo.MultiAdapterModel.from_config(config, device="cpu")
    model.generate([[3]], None, 1)
    model(torch.tensor([[3, 4, 5], [3, 4, 6]]), adapters="reference")
    (said,) = (x for x in caplog.messages if x.startswith("passing over"))
    assert f"{name} (" in said
    assert "times the tolerance" in said
