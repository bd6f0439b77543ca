"""Trains an int8 and a float32 policy on the same replies, so that no sampling sets them apart."""

import torch
import tyro

import fastppo
from benchmarks.study.plan import JUDGE, LABEL, Study
from benchmarks.study.summary import WINDOW, markdown
from fastppo.data import read_prompts
from fastppo.train.scorer import sequences_of


def trainer_on(base, task, steps, reward):
    model = fastppo.MultiAdapterModel.from_pretrained(task["model"], base)
    model.add_adapter("policy", targets=task["lora_targets"], seed=0)
    shared = {name: x for name, x in task.items() if hasattr(fastppo.PPOConfig, name)}
    return fastppo.PPOTrainer(model, fastppo.PPOConfig(**shared | {"steps": steps}), reward)


@torch.no_grad()
def departure(model, rollout):
    """(each token's log-ratio to the reference, the exact KL of a reply)."""
    sequences = sequences_of(rollout)
    policy, reference = sequences.run(model, ["policy", "reference"]).values()
    kl = fastppo.linear_kl_exact(policy.hidden, reference.hidden, model.decoder.head.weight)
    return (policy.logprobs - reference.logprobs)[sequences.mask], kl.sum() / len(rollout)


def main(prompts: str, steps: int = 20) -> None:
    """The float32 policy writes the replies. Both are compared on each batch before they see it."""
    task, reward = Study.read()["fastppo"].settings, fastppo.ClassifierReward(JUDGE, LABEL)
    writer, follower = (trainer_on(x, task, steps + 1, reward) for x in ("float32", "int8"))
    rows = []
    for batch in writer.batches(read_prompts(prompts).rows):
        rollout = writer.rollout(batch)
        if writer.steps and writer.steps % WINDOW == 0:
            ratios, kls = zip(
                *(departure(x.model, rollout) for x in (writer, follower)), strict=True
            )
            alike = torch.corrcoef(torch.stack(ratios))[0, 1]
            rows.append([str(writer.steps), *(f"{kl:.2f}" for kl in kls), f"{alike:.3f}"])
        writer.step(rollout)
        follower.step(
            fastppo.Rollout.from_tokens(rollout.prompt_ids, rollout.reply_ids, rollout.scores)
        )
    print(markdown(["Step", "KL, float32", "KL, int8", "Correlation of the log-ratios"], rows))


if __name__ == "__main__":
    tyro.cli(main)
