"""The reward, and as a script the questions: python task.py FILE"""

import json
import re
import sys
from pathlib import Path

OPTIONS = {"min_terms": 2, "max_terms": 3, "min_digits": 1, "max_digits": 2}


def correct(replies, answer):
    """A reply is right if its last number is the answer."""
    last_numbers = [re.findall(r"-?\d+", reply)[-1:] for reply in replies]
    return [float(last == [right]) for last, right in zip(last_numbers, answer, strict=True)]


if __name__ == "__main__":
    import reasoning_gym

    entries = reasoning_gym.create_dataset("chain_sum", size=3000, seed=0, **OPTIONS)
    Path(sys.argv[1]).write_text(json.dumps({x["question"]: x["answer"] for x in entries}))
