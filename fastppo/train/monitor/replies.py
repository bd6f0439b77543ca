"""What a mean reward hides: replies that were cut, left unjudged, that loop, or that are alike."""

from collections.abc import Sequence
from itertools import compress, islice, pairwise, zip_longest
from statistics import fmean, median

from fastppo.train.rollout import Rollout, ScoredRollout
from fastppo.train.scorer import Scorer

_SHORTEST_LOOP, _LONGEST_PHRASE = 8, 16
_LOOPING = 1 / 3
_LOOPS_BY_NATURE = 0.75
_COMPARED = 7
_NEAR_COPY = 0.2


def repetition(reply: Sequence[int]) -> float:
    """The share of a reply's phrases that occurred before in it.

    Longer texts reuse more, so a phrase is a tenth of the reply: from 2 tokens to 16.
    """
    if len(reply) < _SHORTEST_LOOP:
        return 0.0
    size = min(max(len(reply) // 10, 2), _LONGEST_PHRASE)
    phrases = list(zip(*(reply[start:] for start in range(size)), strict=False))
    return 1 - len(set(phrases)) / len(phrases)


def loops(reply: Sequence[int]) -> bool:
    return repetition(reply) >= _LOOPING


def overlaps(prompts: Sequence[object], replies: Sequence[Sequence[int]]) -> list[list[float]]:
    """For each reply: the share of token pairs that it has in common with each of a few replies
    to other prompts (Jaccard's index). That is 0 if there is only one prompt."""
    pairs = [set(pairwise([-1, *reply])) for reply in replies]
    count = len(replies)
    stride = max(count // _COMPARED, 1)
    steps = sorted(range(1, count), key=lambda step: step % stride)  # far apart, across groups
    found = []
    for row, own in enumerate(pairs):
        others = ((row + step) % count for step in steps)
        compared = islice((pairs[x] for x in others if prompts[x] != prompts[row]), _COMPARED)
        found.append([len(own & x) / max(len(own | x), 1) for x in compared] or [0.0])
    return found


def written(rollout: Rollout) -> list[list[int]]:
    """The policy's own tokens, without a tool's output."""
    if rollout.loss_mask is None:
        return rollout.reply_ids
    return [list(compress(*row)) for row in zip(rollout.reply_ids, rollout.loss_mask, strict=True)]


def _right(rollout: ScoredRollout, scorer: Scorer) -> list[bool]:
    """None is, unless a rule checks each reply against its own row.

    One that reads only the prompt shows that by passing a reply in one row and not in another.
    """
    if scorer.rewards.learned or not rollout.rewards:
        return [False] * len(rollout)
    passed = [score >= 1 for score in next(iter(rollout.rewards.values()))]
    replies = list(map(tuple, rollout.reply_ids))
    by_prompt = len(set(zip(replies, passed, strict=True))) > len(set(replies))
    return passed if by_prompt or scorer.rewards.reads_rows(rollout) else [False] * len(rollout)


def reply_shares(rollout: ScoredRollout, scorer: Scorer) -> dict[str, float]:
    """docs/runs.md defines each."""
    cut = 1 - fmean(rollout.ended)
    text = scorer.model.text
    in_turns = rollout.conversations or text.holds_turns((rollout.prompts or [""])[0])
    should_end = in_turns or scorer.config.stop or not text.continues_text
    right = _right(rollout, scorer)
    return {
        "cut_share": cut,
        "unfinished_share": cut if should_end else 0.0,
        "unjudged_share": rollout.scores.isnan().float().mean().item(),
        **degeneracy(rollout, scorer.rewards.learned, right),
        "right_share": fmean(right),
    }


def degeneracy(
    rollout: Rollout, learned_reward: bool, right: Sequence[bool] = ()
) -> dict[str, float]:
    replies = written(rollout)
    looping = list(map(loops, replies))
    alike = overlaps(rollout.prompt_ids, replies)
    # A rule may ask for one form of reply, and right answers may be few or repeat themselves.
    copied = [
        median(x) >= _NEAR_COPY if learned_reward else x.count(1) >= 0.8 * len(x) for x in alike
    ]
    degenerate = [(x or y) and not z for x, y, z in zip_longest(looping, copied, right)]
    return {
        "repetitive_share": fmean(looping),
        "sameness": fmean(map(median, alike)),
        "degenerate_share": fmean(degenerate),
    }


def has_collapsed(
    degenerate: float, at_first: float, looped_at_first: float, learned_reward: bool
) -> bool:
    """By the share of replies that are degenerate. A rule gets more benefit of the doubt.

    Where nearly all replies looped from the start, as moves or digits do, that share only counts
    the wrong ones.
    """
    if not learned_reward and looped_at_first > _LOOPS_BY_NATURE:
        return False
    return degenerate > at_first + (0.2 if learned_reward else 0.35) * (1 - at_first)
