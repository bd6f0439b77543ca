"""How time and memory grow with steps, batch and vocabulary: `make bench-scaling`. Linux only."""

import statistics
import time

import torch
import transformers

import fastppo
from fastppo.hardware import describe_machine
from fastppo.memory import extra_memory, peak_memory

CPU, PROMPT, REPLY = torch.device("cpu"), 16, 16


def trainer_for(batch_size, vocab=49_152):
    """Four of SmolLM2-135M's thirty layers. Micro-batches have their default size throughout."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=vocab, **sizes, **heads)
    model = fastppo.MultiAdapterModel.from_config(config, device=CPU)
    model.add_adapter("policy")
    model.add_adapter("reward", head="score").requires_grad_(False)
    lengths = {"max_new_tokens": REPLY, "min_new_tokens": REPLY, "generation_batch_size": 8}
    settings = fastppo.PPOConfig(batch_size=batch_size, mini_batch_size=8, epochs=1, **lengths)
    return fastppo.PPOTrainer(model, settings)


def step(trainer):
    """Returns its seconds."""
    prompts, start = (
        torch.randint(10, 4000, (trainer.config.batch_size, PROMPT)),
        time.perf_counter(),
    )
    trainer.step(trainer.rollout(list(prompts)))
    return time.perf_counter() - start


def main():
    print(describe_machine())
    small, peaks = trainer_for(8), {}
    with extra_memory(CPU):  # forgets the peak of loading, which could hide a leak
        for number in range(1, 51):
            step(small)
            peaks[number] = round(peak_memory(CPU) / 1e6)
    print("peak MB after step:", {number: peaks[number] for number in (1, 2, 5, 10, 25, 50)})

    large, times = trainer_for(80), []
    for _ in range(3):
        times.append((statistics.median(step(small) for _ in range(3)), step(large)))
    one, ten = map(statistics.median, zip(*times, strict=True))
    print(f"a step of 8 replies: {one:.2f} s; of 80: {ten:.2f} s, which is {ten / one:.1f} times")

    for replies, vocab in ((8, 49_152), (80, 49_152), (8, 151_936), (80, 151_936)):
        trainer = trainer_for(replies, vocab)
        with extra_memory(CPU) as extra:
            step(trainer)
            logits = 4 * replies * REPLY * vocab
            print(
                f"{replies} replies, vocabulary {vocab:,}: {extra() / 1e6:.0f} MB above the model; "
                f"the replies' logits would take {logits / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
