import random

import pytest

from benchmarks.skill import maze

PROMPT = (
    "# # # # # # # # # / # S . . . . . . # / # . # # # # # # # / # . # . . . . . # / "
    "# . # . # # # # # / # . # . . . . . # / # . # . # # # . # / # . . . . . # G # / "
    "# # # # # # # # # /"
)
PATH = "D D D D D D R R U U R R R R D D"


@pytest.mark.parametrize(
    ("reply", "solves", "arrives", "well_formed"),
    [
        (PATH, True, True, True),
        (f"R L {PATH}", True, True, True),
        ("D D D D D D R R R R R R", False, True, True),  # through a wall
        (f"{PATH} U", False, False, True),
        (f"{PATH} G", False, False, False),
        ("U U U U", False, False, True),
        ("R L " * 16, False, False, False),
        ("", False, False, False),
    ],
)
def test_a_reply_must_end_at_the_goal_and_enter_no_wall(reply, solves, arrives, well_formed):
    assert maze.solved([PROMPT], [reply]) == [solves]
    assert maze.ends_at_the_goal(reply) == arrives
    assert maze.is_well_formed(reply) == well_formed


def test_each_maze_is_a_tree_that_its_own_path_solves():
    draw = random.Random(1)
    for prompt, path in (maze.carve(draw) for _ in range(50)):
        assert prompt.count(".") + 2 == 16 + 15
        assert maze.reaches_the_goal(prompt, path)


def test_no_held_out_maze_is_trained_on(monkeypatch):
    monkeypatch.setattr(maze, "FOR_TRAINING", 2000)
    held_out, training = (dict(x) for x in maze.split())
    assert (len(held_out), len(training), held_out.keys() & training.keys()) == (1000, 2000, set())
