"""The optimiser's settings, against torch's AdamW."""

import pytest
import torch
from torch.testing import assert_close

from fastppo import InputError, PPOConfig
from fastppo.commands.flags import parse
from fastppo.commands.train.settings import TrainSettings
from fastppo.train.update.optimizer import Optimizer
from fastppo.train.update.sharding import optimizer_for


def test_it_is_adamw_with_no_decay_on_vectors():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((3, 5), (5,), (2, 2))]
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    config = PPOConfig(weight_decay=0.3, adam_betas=(0.5, 0.8), adam_epsilon=0.1, max_grad_norm=0)
    optimizer = Optimizer(config, [(ours, 0.2)])
    groups = [{"params": theirs[::2]}, {"params": theirs[1:2], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.1, betas=(0.5, 0.8), eps=0.1, weight_decay=0.3)
    for _ in range(3):
        for own, other in zip(ours[:2], theirs, strict=False):  # the last gets no gradient
            other.grad = torch.randn_like(own)
            own.grad = other.grad.clone()
        optimizer.step(0.5)
        adamw.step()
    assert_close(ours, theirs)


def test_a_second_backward_can_add_to_the_first():
    weights = [torch.ones(2, requires_grad=True) for _ in range(3)]
    optimizer = Optimizer(PPOConfig(), [(weights, 0.1)])
    (weights[0] + 2 * weights[1]).sum().backward()
    with optimizer.adding():
        optimizer.zero_grad()
        (3 * weights[1] + 4 * weights[2]).sum().backward()
    assert [x.grad[0].item() for x in weights] == [1, 5, 4]


@pytest.mark.parametrize("betas", [0.9, (0.9,), (0.9, 1.0), (-0.1, 0.9), ("a", "b")])
def test_bad_betas_are_refused(betas):
    with pytest.raises(InputError, match=r"adam_betas is .* two numbers"):
        PPOConfig(adam_betas=betas)


def test_zero2_refuses_weight_decay():
    with pytest.raises(InputError, match="drop weight_decay"):
        optimizer_for(PPOConfig(zero2=True, weight_decay=0.1), [])


@pytest.mark.parametrize("flags", ["--adam-betas 0.8 0.95", "--config FILE"])
def test_the_betas_are_a_flag_and_a_files_setting(flags, tmp_path):
    (file := tmp_path / "run.yaml").write_text("adam_betas: [0.8, 0.95]")
    line = f"--model m --prompts p --reward python:a.py:f --out run {flags}"
    settings = parse(TrainSettings, "train", line.replace("FILE", str(file)).split())
    assert settings.ppo.adam_betas == (0.8, 0.95)
