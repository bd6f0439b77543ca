"""Prints the tables of docs/performance.md, from the formula that `--dry-run` uses."""

import torch
import transformers

from benchmarks.study.page import results
from benchmarks.study.runs import MODEL
from fastppo import PPOConfig
from fastppo.commands.dry_run.estimate import Estimate
from fastppo.config.model import Lora
from fastppo.model.sizes import Sizes

RANKS, REPLIES, TOKENS = 8, 8, 1024
"""Each rank has that many replies in a step, of that many tokens with their prompts."""
SHAPE = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
LLAMAS = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
SET_UPS = {
    "LoRA, int8": ("int8", True, False),
    "LoRA, nf4": ("nf4", True, False),
    "full, bfloat16 reference": ("bfloat16", False, False),
    "the same with ZeRO-2": ("bfloat16", False, True),
}


def llama(name):
    shape = dict(zip(SHAPE, LLAMAS[name], strict=True))
    shared = {"vocab_size": 128_256, "num_key_value_heads": 8, "dtype": torch.bfloat16}
    return transformers.LlamaConfig(**shape, **shared, tie_word_embeddings=name == "1B")


def predicted():
    for label, (base, lora, zero2) in SET_UPS.items():
        config, memory, sent = PPOConfig(gradient_checkpointing=True, zero2=zero2), [], []
        for name in LLAMAS:
            sizes = Sizes(llama(name), base, torch.device("cuda"))
            estimate = Estimate(sizes, Lora(lora=lora), config, RANKS)
            memory.append(sum(estimate.memory(TOKENS, 1, REPLIES * TOKENS).values()))
            # Two epochs of two mini-batches, each of which is two passes on a rank.
            sent.append(4 * estimate.exchanged(passes=2))
        yield label, *memory, *sent


def measured():
    """The study's runs: (label, the formula's bytes, the process's peak)."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    for base in ("int8", "float32"):
        estimate = Estimate(Sizes(config, base, torch.device("cpu")), Lora(), PPOConfig())
        total, peak = sum(estimate.memory(26, 0, 32 * 26).values()), results(base)[0]["peak_bytes"]
        yield f"GPT-2, {base}", total, peak, peak - total


if __name__ == "__main__":
    for rows in (predicted(), measured()):
        for label, *sizes in rows:
            cells = (f"{x / 1e9:,.{2 if x < 10e9 else 0}f}" for x in sizes)
            print(f"| {' | '.join([label, *cells])} |")
        print()
