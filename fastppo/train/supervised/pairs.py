"""What reward training and DPO share: preference pairs in passes, and how well they are ranked."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastppo.text.examples import Place, PreferencePair, Row
from fastppo.train.batching.passes import Load
from fastppo.train.supervised.algorithm import SupervisedAlgorithm


class PairAlgorithm(SupervisedAlgorithm[PreferencePair]):
    def encode(self, rows: Iterable[Row], place: Place | None = None) -> list[PreferencePair]:
        return self.encoder.pairs(rows, place)

    def size(self, item: PreferencePair) -> int:
        return 2 * len(item.prompt) + len(item.chosen) + len(item.rejected)

    def load(self, item: PreferencePair) -> Load:
        """The sides share the prompt. Outputs may start at its last token."""
        size = len(item.prompt) + len(item.chosen) + len(item.rejected)
        return Load(np.array(item.prompt[:-1], np.int64), size)

    def weight(self, item: PreferencePair) -> int:
        return 1


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval for a proportion."""
    z2 = 1.96**2 / count
    middle = share + z2 / 2
    half = math.sqrt(z2 * share * (1 - share) + z2**2 / 4)
    return (middle - half) / (1 + z2), (middle + half) / (1 + z2)


def wins(margins: Tensor) -> Tensor:
    """1 for a positive margin; a tie counts half."""
    return (margins.sign() + 1) / 2


def measure_scores(pairs: Sequence[PreferencePair], scores: Tensor) -> dict[str, float]:
    """Accuracy with its 95% interval, beside what length alone would reach."""
    lengths = torch.tensor([[len(pair.chosen), len(pair.rejected)] for pair in pairs]).float()
    accuracy, longer = (wins(x[:, 0] - x[:, 1]).mean().item() for x in (scores, lengths))
    low, high = wilson_interval(accuracy, len(pairs))
    correlation = torch.corrcoef(torch.stack([scores.flatten(), lengths.flatten()]))[0, 1]
    return {
        "eval/pairs": len(pairs),
        "eval/loss": -F.logsigmoid(scores[:, 0] - scores[:, 1]).mean().item(),
        "eval/accuracy": accuracy,
        "eval/accuracy_low": low,
        "eval/accuracy_high": high,
        "eval/longer_baseline": longer,
        "eval/shorter_baseline": 1 - longer,
        "eval/length_correlation": correlation.nan_to_num().item(),
        "eval/score_mean": fmean(scores.flatten().tolist()),
    }
