"""One contender of compare_trl.py: runs a step each time that it reads a line.

python benchmarks/iteration.py WORK {fastppo,release,generic,trl-0.11,trl-1.12,trl-1.20} PRECISION

It also runs on the release, so it uses nothing that the release lacks.
"""

import json
import statistics
import sys
import tempfile
import time

import torch

import fastppo
from fastppo.bench import group_step, trl_group_step, trl_iteration
from fastppo.memory import peak_memory

ROWS, LENGTH, TARGETS = 16, 64, ["q_proj", "k_proj", "v_proj", "o_proj"]
MODEL = "HuggingFaceTB/SmolLM2-135M"
GROUP_TASKS = {
    "group-step": group_step.GroupTask(),
    "long-replies": group_step.GroupTask(2, 8, 16, 16, shortest=384, longest=384),
    "long-tail": group_step.GroupTask(shortest=8, longest=512),
}
NETWORKS = {"fastppo": "fused", "release": "fused", "generic": "generic"}
CPU = torch.device("cpu")
RESULTS, sys.stdout = sys.stdout, sys.stderr  # trainers print too


def prompts(rows=ROWS):
    return torch.randint(100, 40_000, (rows, LENGTH))


class Clock:
    def start(self):
        if not sys.stdin.readline():
            sys.exit()
        self.started = time.perf_counter()

    def stop(self):
        result = {"seconds": time.perf_counter() - self.started, "peak_bytes": peak_memory(CPU)}
        print(json.dumps(result), file=RESULTS, flush=True)

    def serve(self, iterate):
        while True:
            self.start()
            iterate(prompts())
            self.stop()


def run_fastppo(precision, name, clock):
    model = fastppo.MultiAdapterModel.from_pretrained(name, precision, device=CPU)
    model.add_adapter("policy", 16, targets=TARGETS)
    model.add_adapter("reward", 16, targets=TARGETS, head="score").requires_grad_(False)
    sizes = {"batch_size": ROWS, "mini_batch_size": ROWS // 2, "epochs": 2}
    config = fastppo.PPOConfig(**sizes, max_new_tokens=LENGTH, min_new_tokens=LENGTH)
    trainer = fastppo.PPOTrainer(model, config)
    clock.serve(lambda ids: trainer.step(trainer.rollout(list(ids))))


def run_trl_0_11(precision, name, clock):
    clock.serve(trl_iteration.build(name, precision, TARGETS, ROWS, LENGTH, CPU))


def run_trl_1_12(precision, name, clock):
    """This version needs a separate reward model and critic. The critic gets the same LoRA."""
    import datasets
    import peft
    import transformers
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    class Timed(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            clock.start()

        def on_step_end(self, *args, **kwargs):
            clock.stop()
            clock.start()

    def lora(task):
        return peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS, task_type=task)

    def scorer():
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(name, num_labels=1, dtype=precision)

    policy = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=precision)
    policy.generation_config.min_new_tokens = LENGTH
    critic = peft.inject_adapter_in_model(lora(None), scorer())
    critic.score.requires_grad_()
    data = datasets.Dataset.from_dict({"input_ids": prompts(100 * ROWS).tolist()})
    settings = {"per_device_train_batch_size": ROWS // 2, "gradient_accumulation_steps": 2}
    settings |= {"num_mini_batches": 2, "num_ppo_epochs": 2, "response_length": LENGTH}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    settings |= {"num_sample_generations": 0, "save_strategy": "no", "temperature": 1.0}
    with tempfile.TemporaryDirectory() as folder:
        PPOTrainer(
            PPOConfig(folder, total_episodes=len(data), **settings),
            trl_iteration.placeholder_tokenizer(),
            model=policy,
            ref_model=None,
            reward_model=scorer(),
            train_dataset=data,
            eval_dataset=data,
            value_model=critic,
            callbacks=[Timed()],
            peft_config=lora("CAUSAL_LM"),
        ).train()


def run_group_step(task, trainer, precision, clock):
    name = f"{MODEL}-Instruct"
    if trainer in NETWORKS:
        network = NETWORKS[trainer]
        model = fastppo.MultiAdapterModel.from_pretrained(
            name, precision, device=CPU, network=network
        )
        step = group_step.build(model, task)
    else:
        step = trl_group_step.build(name, precision, task, CPU)

    def checked(_):
        assert step() == statistics.fmean(task.lengths)

    clock.serve(checked)


if __name__ == "__main__":
    torch.manual_seed(0)
    work, trainer, precision = sys.argv[1:]
    if work in GROUP_TASKS:
        run_group_step(GROUP_TASKS[work], trainer, precision, Clock())
    trainers = {"trl-0.11": run_trl_0_11, "trl-1.12": run_trl_1_12}
    trainers.get(trainer, run_fastppo)(precision, MODEL, Clock())
