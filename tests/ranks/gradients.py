"""Checkpointer each trainer's first gradient. The same script runs alone and under a launcher."""

import random
import sys

import tiny
import torch
from safetensors.torch import save_file

import fastppo
from fastppo import ranks

folder, out, *flags = sys.argv[1:]
SHARDS = {"zero2": "--zero2" in flags}
found = {}


def model(lora=True):
    loaded = fastppo.MultiAdapterModel.from_pretrained(folder, "float32")
    # The ranks start differently, and must all take the first one's weights.
    torch.manual_seed(ranks.index())
    tiny.randomise(loaded.add_adapter("policy", **{"rank": 4} if lora else {"lora": False}))
    tiny.randomise(loaded.add_adapter("scorer", rank=4, head="score"))
    return loaded


def watched(name, trainer):
    """Keeps the gradient that Adam is first given. A sharded one is put together again."""
    optimizer, parts = trainer.optimizer, []
    adams = [optimizer._shard_adam, optimizer.adam] if SHARDS["zero2"] else [optimizer.adam]

    def record(adam, *_):
        weights = [x for group in adam.param_groups for x in group["params"]]
        grads = [(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in weights]
        if adam is not optimizer.adam:
            size = sum(x.numel() for x in optimizer._sharded)
            grads = [torch.cat(ranks.gather(*grads))[:size]]
        parts.append(torch.cat([torch.zeros(0), *grads]))
        found[name] = torch.cat(parts[: len(adams)])

    for adam in adams:
        adam.register_step_pre_hook(record)
    return trainer


def note(name, row):
    kept = [x for key, x in sorted(row.items()) if not key.startswith(("time/", "memory/"))]
    found[f"{name} metrics"] = torch.tensor(kept, dtype=torch.float64)


torch.manual_seed(1)
lengths, scores = [1, 9, 3, 14, 2, 6], [3, -1, 0, 2, 1, -2]
columns = tiny.random_rows(*lengths[::-1]), tiny.random_rows(*lengths), scores
settings = {"batch_size": 6, "score_scaling": "normalize", "adaptive_kl_target": 1.0} | SHARDS
for name, cut, more in [
    ("unequal", 2, {"mini_batch_size": 6, "whiten": "mini-batch", "entropy_coef": 0.01}),
    ("one rank empty", 6, {"mini_batch_size": 1, "epochs": 1, "learning_rate": 1e-5}),
    ("early stop", 4, {"target_kl": 1e-9}),
    ("full", 3, {"mini_batch_size": 6, "micro_batch_tokens": 20}),
]:
    own = [slice(cut), slice(cut, None)][ranks.index()] if ranks.count() > 1 else slice(None)
    config = fastppo.PPOConfig(**settings | more)
    trainer = watched(name, fastppo.PPOTrainer(model(name != "full"), config))
    note(name, trainer.step(fastppo.Rollout.from_tokens(*(x[own] for x in columns))))

config = fastppo.PPOConfig(
    algorithm="grpo", steps=1, batch_size=12, max_new_tokens=9, pretrain_coef=0.5, **SHARDS
)
trainer = fastppo.PPOTrainer(
    model(), config, lambda _, replies: list(map(len, replies)), pretrain_texts=["w1 w2", "w3"]
)
note("sampled", watched("sampled", trainer).train(["good", "bad w1 w2", "w3 w4 w5"])[0])

# Means for each reply, some of which are masked, over groups that were drawn again.
options = {"loss": "gspo", "aggregation": "reply", "mask_unfinished": True, "stop": ("w1", "w2")}
options["max_new_tokens"] = 3
config = fastppo.PPOConfig(
    algorithm="grpo", steps=1, batch_size=12, resample_flat_groups=True, **options, **SHARDS
)
trainer = fastppo.PPOTrainer(
    model(),
    config,
    lambda prompts, replies: [len(y) * ("w" in x) for x, y in zip(prompts, replies, strict=True)],
)
row = watched("resampled", trainer).train(["good", "bad w1 w2", "w3 w4 w5"])[0]
assert row["objective/resampled_groups"] > 0
assert 0 < row["tokens/ended_share"] < 1
note("resampled", row)

# A prefix spans micro-batches, and a group spans the ranks.
config = fastppo.PPOConfig(
    algorithm="rloo", steps=1, batch_size=12, mini_batch_size=12, micro_batch_tokens=30, **SHARDS
)
trainer = fastppo.PPOTrainer(model(), config, lambda _, replies: list(map(len, replies)))
prompts = ["w1 " * 20 + f"w{i} " * 20 for i in range(2, 5)]
note("shared", watched("shared", trainer).train(prompts)[0])

pairs = tiny.pairs(5, random.Random(0))
trainer = watched(
    "reward", fastppo.RewardTrainer(model(), fastppo.RewardConfig(**SHARDS), "scorer")
)
note("reward", trainer.train(pairs)[0] | trainer.evaluate(pairs))
trainer = watched("dpo", fastppo.DPOTrainer(model(), fastppo.DPOConfig(**SHARDS)))
note("dpo", trainer.train(pairs)[0] | trainer.evaluate(pairs))
examples = [{"prompt": "w1", "reply": " w2 w3"}]
trainer = watched("sft", fastppo.SFTTrainer(model(), fastppo.SFTConfig(**SHARDS), "policy"))
note("sft", trainer.train(examples)[0] | trainer.evaluate(examples))

save_file(found, f"{out}-{ranks.index()}")
