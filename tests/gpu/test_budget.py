"""`make gpu-budget` counts what it says, and can fail."""

import pytest
import torch

pytest.importorskip("triton")
from gpu import budget
from gpu.counted_card import CountedCard


def test_launches_and_bytes_are_counted(capsys):
    with CountedCard(80, 90).in_place() as card:
        x = torch.empty(10, 100, device="meta")
        (x[:5] + x[0]).bfloat16().view(-1)
    assert [(x.name, x.bytes) for x in card.launches] == [("add", 4400), ("_to_copy", 3000)]
    assert card.memory.peak == 4000 + 2000 + 1000
    assert budget.report({budget.KERNELS: 330}, {})
    assert not budget.report({budget.KERNELS: 331, budget.STEPS: 1}, {})
    assert capsys.readouterr().out.count("OVER") == 1


@pytest.mark.slow
@pytest.mark.parametrize("card", [budget.on_80_gb, budget.on_24_gb, budget.on_a_t4])
def test_the_reference_step_is_within_its_limits(card):
    assert budget.report(*card())
