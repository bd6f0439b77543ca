"""Decoding beside the memory's speed: python benchmarks/decoding.py."""

import statistics
import time

import torch

import fastppo
from fastppo.bench import ceilings
from fastppo.hardware import describe_machine

CPU, STEPS = torch.device("cpu"), 24
CASES = [(1, 32), (8, 32), (64, 32), (1, 2048), (8, 2048)]
"""(rows, the tokens of the prompt that they share)"""


def seconds_a_step(model, rows, context):
    """Between a reply's first token and its last, so without reading the prompt."""
    marks, head = [], model.network.logits
    model.network.logits = lambda hidden: marks.append(time.perf_counter()) or head(hidden)
    prompt = torch.randint(10, model.vocab_size, (context,)).tolist()
    model.generate([prompt] * rows, None, STEPS, min_new_tokens=STEPS)
    del model.network.logits
    return (marks[-1] - marks[0]) / (len(marks) - 1)


if __name__ == "__main__":
    model = fastppo.MultiAdapterModel.from_pretrained("HuggingFaceTB/SmolLM2-135M", device=CPU)
    weights = [model.network.head.weight, *(x.weight for x in model.network.linears)]
    read = sum(x.data.nbytes for x in weights)
    print(describe_machine())
    for rows, context in CASES:
        turns = [
            (seconds_a_step(model, rows, context), ceilings.rate(ceilings.stream(CPU), CPU))
            for _ in range(3)
        ]
        step, rate = map(statistics.median, zip(*turns, strict=True))
        share = f"{read / step / rate:.0%} of {rate / 1e9:.0f} GB/s"
        print(f"{rows:2} rows after {context:4}: {rows / step:4.0f} tokens/s, weights at {share}")
