"""Mazes of 9 x 9 squares, their checker, and the random model that learns them.

A maze is a spanning tree of 4 x 4 rooms, so one path leads from the top left to the bottom right.
The commands load `solved` from this file as their reward.
"""

import json
import random
from collections import Counter

SIZE, HELD_OUT, FOR_TRAINING = 9, 1000, 24_000
START, GOAL = (1, 1), (SIZE - 2, SIZE - 2)
MOVES = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}
WORDS = ["<pad>", "<end>", "#", ".", "S", "G", "/", *MOVES]
LONGEST_REPLY = 32


def carve(draw):
    """Prim's algorithm, with random doors. Returns the prompt and its path."""
    paths, open_squares = {START: []}, {START}
    doors = [(START, move) for move in MOVES]
    while doors:
        (row, column), move = doors.pop(draw.randrange(len(doors)))
        down, right = MOVES[move]
        room = row + 2 * down, column + 2 * right
        if room not in paths and all(0 < x < SIZE for x in room):
            paths[room] = [*paths[row, column], move, move]
            open_squares |= {(row + down, column + right), room}
            doors += [(room, move) for move in MOVES]
    marks = dict.fromkeys(open_squares, ".") | {START: "S", GOAL: "G"}
    rows = (" ".join(marks.get((y, x), "#") for x in range(SIZE)) + " /" for y in range(SIZE))
    return " ".join(rows), " ".join(paths[GOAL])


def reaches_the_goal(prompt, reply):
    """It must end there, and never have entered a wall."""
    grid = [row.split() for row in prompt.split("/")]
    row, column = START
    for word in reply.split():
        if word not in MOVES:
            return False
        row, column = row + MOVES[word][0], column + MOVES[word][1]
        if grid[row][column] == "#":
            return False
    return (row, column) == GOAL


def is_well_formed(reply):
    """Nothing but moves, and then an end within the limit."""
    words = reply.split()
    return 0 < len(words) < LONGEST_REPLY and all(x in MOVES for x in words)


def ends_at_the_goal(reply):
    """Whether it would solve a maze that has no inner walls."""
    inside = "# " + ". " * (SIZE - 2) + "# /"
    edge = "# " * SIZE + "/"
    return reaches_the_goal(edge + inside * (SIZE - 2) + edge, reply)


def solved(prompts, completions, **_):
    return [float(reaches_the_goal(*pair)) for pair in zip(prompts, completions, strict=True)]


def split():
    """(held out, for training). No maze is in both, and every run has the same."""
    draw, mazes = random.Random(0), {}
    while len(mazes) < HELD_OUT + FOR_TRAINING:
        mazes.update([carve(draw)])
    rows = list(mazes.items())
    draw.shuffle(rows)  # the likeliest mazes were found first
    return rows[:HELD_OUT], rows[HELD_OUT:]


def best_fixed_path(mazes):
    """The share that a policy solves if it ignores the maze."""
    return Counter(path for _, path in mazes).most_common(1)[0][1] / len(mazes)


def write(folder):
    held_out, training = split()
    files = {
        "held-out": [{"prompt": x} for x, _ in held_out],
        "prompts": [{"prompt": x} for x, _ in training],
        "examples": [{"prompt": x, "completion": f" {path}"} for x, path in training],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def save_random_model(folder, seed):
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.decoder = decoders.WordPiece(cleanup=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
