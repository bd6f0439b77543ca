"""Times the reference GPU step on one trainer, after a step that warms it up."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from gpu.reference_step import JOBS, reward

import fastppo
from fastppo.check.trials import now
from fastppo.memory import peak_memory

PEERS_ROWS = 4
"""In one of their training passes, which keep all their logits."""
KERNELS_SHOWN = 40


def timed(step, device):
    start = now(device)
    result = step()
    return now(device) - start, result


def profile(step, device):
    """The seconds of each kernel, the longest first. With no card, those of torch's ops."""
    kinds = torch.profiler.ProfilerActivity
    on_a_card = device.type == "cuda"
    with torch.profiler.profile(activities=[kinds.CUDA if on_a_card else kinds.CPU]) as profiler:
        step()
        now(device)
    rows = [
        {"kernel": x.key[:120], "calls": x.count, "seconds": microseconds / 1e6}
        for x in profiler.key_averages()
        if (microseconds := x.self_device_time_total if on_a_card else x.self_cpu_time_total)
    ]
    return sorted(rows, key=lambda row: -row["seconds"])[:KERNELS_SHOWN]


def with_fastppo(job, device):
    options = {"device": device, "tokenizer": job.tokenizer()}
    model = fastppo.MultiAdapterModel.from_config(job.model, **options)
    trainer, rows = job.trainer(model), job.rows()
    yield {"warm_up_seconds": timed(lambda: trainer.step(trainer.rollout(rows)), device)[0]}
    rollout_seconds, rollout = timed(lambda: trainer.rollout(rows), device)
    update_seconds, metrics = timed(lambda: trainer.step(rollout), device)
    sizes = "micro_batch_tokens", "gradient_checkpointing", "generation_batch_size"
    yield {
        "seconds": rollout_seconds + update_seconds,
        "reply_tokens": sum(map(len, rollout.reply_ids)),
        "sizes": {name: getattr(trainer.config, name) for name in sizes},
        "metrics": metrics,
    }

    # A whole generation would have a third of a million events. These are its middle steps.
    half = job.reply_tokens // 2
    begun = [x + y[:half] for x, y in zip(rollout.prompt_ids, rollout.reply_ids, strict=True)]
    few = {"max_new_tokens": min(half, 64), "batch_size": trainer.config.rows_in_flight}
    yield {"reading_and_decoding": profile(lambda: model.generate(begun, **few), device)}
    again = fastppo.Rollout.from_tokens(
        rollout.prompt_ids, rollout.reply_ids, rollout.scores.tolist()
    )
    yield {"updating": profile(lambda: trainer.step(again), device)}


def _peers_model(job, device):
    """(the model in bfloat16, its LoRA)."""
    import peft

    with device:
        model = transformers.AutoModelForCausalLM.from_config(job.model, dtype=torch.bfloat16)
    return model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def with_peft(job, device):
    """As it is written by hand: with one update, the ratio is 1 and no scoring pass is needed."""
    import peft

    model = peft.get_peft_model(*_peers_model(job, device))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adam = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 3e-4, fused=True)

    def step(prompts, new):
        prompts = torch.tensor(prompts, device=device).repeat_interleave(job.group, 0)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": new}
        ids = model.eval().generate(prompts, attention_mask=torch.ones_like(prompts), **sampling)
        scores = torch.tensor(reward(ids[:, -new:].tolist()), device=device).view(-1, job.group)
        gains = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
        model.train()
        for rows, gain in zip(
            ids.split(PEERS_ROWS), gains.view(-1, 1).split(PEERS_ROWS), strict=True
        ):
            logits = model(rows[:, :-1], logits_to_keep=new, use_cache=False).logits
            logp = logits.float().log_softmax(-1).gather(2, rows[:, -new:, None])[..., 0]
            (-(gain * logp).sum() / (len(ids) * new)).backward()
        adam.step()
        adam.zero_grad()
        return (ids.shape[1] - prompts.shape[1]) * len(ids)

    step(job.rows()[:1], 2)
    seconds, tokens = timed(lambda: step(job.rows(), job.reply_tokens), device)
    yield {"seconds": seconds, "reply_tokens": tokens}


def with_trl(job, device):
    """Its own generation, without vLLM. The time is the first step's: a second would not fit."""
    import datasets
    import trl

    tokenizer = job.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "0"
    texts = [" ".join(map(str, row)) for row in job.rows()]
    lengths = []

    def score(completion_ids, **_):
        lengths[:] = map(len, completion_ids)
        return reward(completion_ids)

    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            use_cpu=device.type == "cpu",
            num_generations=job.group,
            per_device_train_batch_size=PEERS_ROWS,
            gradient_accumulation_steps=job.prompts * job.group // PEERS_ROWS,
            max_completion_length=job.reply_tokens,
            generation_kwargs={"min_new_tokens": job.reply_tokens},
            max_steps=1,
            save_strategy="no",
            report_to="none",
        )
        model, lora = _peers_model(job, device)
        data = datasets.Dataset.from_dict({"prompt": texts})
        trainer = trl.GRPOTrainer(
            model, score, config, data, processing_class=tokenizer, peft_config=lora
        )
        seconds, _ = timed(trainer.train, device)
    yield {"seconds": seconds, "reply_tokens": sum(lengths), "version": trl.__version__}


TRAINERS = {"fastppo": with_fastppo, "peft": with_peft, "trl": with_trl}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="where the results go, as they come")
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("job", choices=JOBS, help="tiny runs on the CPU")
    arguments = parser.parse_args()
    device = torch.device("cpu" if arguments.job == "tiny" else "cuda:0")
    results = {"trainer": arguments.trainer, "job": arguments.job}
    try:
        for more in TRAINERS[arguments.trainer](JOBS[arguments.job], device):
            results |= more | {"peak_bytes": peak_memory(device)}
            arguments.json.write_text(json.dumps(results))
    except torch.OutOfMemoryError:
        if arguments.trainer == "fastppo":
            raise
        arguments.json.write_text(json.dumps(results | {"out_of_memory": True}))


if __name__ == "__main__":
    main()
