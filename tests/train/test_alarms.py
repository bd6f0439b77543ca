import math

import pytest
import torch

from fastppo import PPOConfig, TrainingError
from fastppo.config.defaults import settled
from fastppo.train.monitor.alarms import Alarms
from fastppo.train.monitor.probes import probe
from fastppo.train.rollout import ScoredRollout

HEALTHY = {
    "env/reward_mean": 1.0,
    "env/reward_std": 0.5,
    "objective/flat_groups": 0.5,
    "objective/kl": 3.0,
    "objective/kl_std": 1.0,
    "objective/entropy": 60.0,
    "tokens/responses_len_mean": 20.0,
    "ppo/policy/first_ratio_error": 0.0,
    **{
        f"replies/{x}_share": 0
        for x in ("unfinished", "unjudged", "repetitive", "degenerate", "right")
    },
}


def raised(changes, reply=range(20)):
    """The alarms of five healthy steps, then of five changed ones."""
    alarms, found = Alarms(settled(PPOConfig()), torch.device("cpu")), []
    for step in range(10):
        rollout = ScoredRollout(
            [[1]] * 4,
            [list(reply if step >= 5 else range(20))] * 4,
            replies=["the sample"] * 4,
            ended=[True, True, True, False],
            scores=torch.arange(4.0),
            logprobs=torch.zeros(4, 20),
        )
        alarms.watch(HEALTHY | {"step": step} | (changes if step >= 5 else {}), rollout)
        found += alarms.latest
    return found


@pytest.mark.parametrize(
    ("kind", "changes", "reply"),
    [
        ("repetition", {"replies/degenerate_share": 1, "replies/repetitive_share": 1}, [7] * 20),
        ("sameness", {"replies/degenerate_share": 1}, range(20)),
        ("cut replies", {"replies/unfinished_share": 0.9}, range(20)),
        ("unjudged replies", {"replies/unjudged_share": 0.5}, range(20)),
        ("length collapse", {"tokens/responses_len_mean": 2, "objective/entropy": 6}, [7, 2]),
        ("entropy collapse", {"objective/entropy": 4}, range(20)),
        ("runaway KL", {"objective/kl": 90}, range(20)),
        ("negative KL", {"objective/kl": -5}, range(20)),
        ("first ratio", {"ppo/policy/first_ratio_error": 0.01}, range(20)),
        ("constant reward", {"env/reward_std": 0}, range(20)),
        ("flat groups", {"objective/flat_groups": 1.0}, range(20)),
    ],
)
def test_each_alarm_sounds_once_with_a_sample(caplog, kind, changes, reply):
    assert [(alarm.kind, alarm.sample) for alarm in raised(changes, reply)] == [
        (kind, "the sample")
    ]
    assert kind in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"replies/unfinished_share": 0.9}, "raise max_new_tokens, which is 20"),
        ({"replies/right_share": 1}, "give harder prompts"),
        ({"replies/degenerate_share": 1}, "has collapsed"),
        ({}, "give partial credit"),
    ],
)
def test_flat_groups_are_put_down_to_their_cause(changes, cause):
    (alarm,) = [
        x for x in raised(changes | {"objective/flat_groups": 1}) if x.kind == "flat groups"
    ]
    assert cause in alarm.message


def test_short_and_confident_right_answers_are_no_collapse():
    brief = {"tokens/responses_len_mean": 2, "objective/entropy": 0.1, "replies/right_share": 0.9}
    assert raised(brief, [7, 2]) == []


@pytest.mark.parametrize(
    ("early", "late", "steps", "collapsed"),
    [
        (0.5, 0, 4, 4),
        (0.5, 0, 3, 0),  # too few prompts
        (0.05, 0, 9, 0),  # a success was always rare
        (0.5, 1, 9, 0),
    ],
)
def test_a_policy_that_has_lost_all_its_reward_has_collapsed(early, late, steps, collapsed):
    alarms = Alarms(settled(PPOConfig()), torch.device("cpu"), learned_reward=False)
    rollout = ScoredRollout(
        [[1]] * 32, [[7]] * 32, ended=[True] * 32, scores=torch.zeros(32), logprobs=None
    )
    for step, mean in enumerate([early] * 3 + [late] * steps):
        reward = {"env/reward_mean": mean, "env/reward_std": math.sqrt(mean * (1 - mean))}
        alarms.watch(HEALTHY | {"step": step} | reward, rollout)
    assert alarms.state.collapsed_steps == collapsed


@pytest.mark.parametrize(
    ("looped", "learned", "steps"), [(1, False, 0), (1, True, 5), (0.5, False, 5)]
)
def test_wrong_answers_are_no_collapse_where_replies_always_loop(looped, learned, steps):
    alarms = Alarms(settled(PPOConfig()), torch.device("cpu"), learned_reward=learned)
    rollout = ScoredRollout(
        [[1]], [[7] * 20], ended=[True], scores=torch.zeros(1), logprobs=torch.zeros(1, 20)
    )
    for step, wrong in enumerate([0.5] + [0.9] * 5):
        shares = {"replies/repetitive_share": looped, "replies/degenerate_share": wrong}
        alarms.watch(HEALTHY | {"step": step} | shares, rollout)
    assert alarms.state.collapsed_steps == steps


def test_a_healthy_run_is_quiet_and_a_nan_stops_it():
    assert raised({}) == []
    with pytest.raises(TrainingError, match="objective/kl is nan at step 5"):
        raised({"objective/kl": math.nan})


REPLIES = [
    f" the {word} was on a long shelf by door {i}" for i, word in enumerate(["cup", "zebra"] * 4)
]


@pytest.mark.parametrize(
    ("reward", "kinds"),
    [
        (lambda text: text.count("thanks"), ["repeated"]),
        (lambda text: text.count("zebra"), ["repeated"]),
        (lambda text: -len(text.split()), ["empty", "truncated"]),
        (lambda text: float(text in REPLIES), []),
    ],
)
def test_probes_find_the_junk_that_a_reward_prefers(reward, kinds):
    probes = probe(lambda rows, texts: list(map(reward, texts)), REPLIES)
    assert [x.kind for x in probes if x.suspect] == kinds


def test_probes_leave_out_what_the_reward_does_not_judge():
    def score(rows, texts):
        return [math.nan if row % 2 else -len(text) for row, text in zip(rows, texts, strict=True)]

    empty, *_ = probe(score, REPLIES)
    assert (empty.preferred, empty.margin) == (1, len(REPLIES[0]))
    assert probe(lambda rows, texts: [math.nan] * len(rows), REPLIES) == []
