# Checked by a step on a tiny model. Not run at full size.
model: Qwen/Qwen2.5-1.5B-Instruct
prompts: hf:trl-lib/DeepMath-103K:train
reward: python:recipes/dapo/reward.py:correct
out: runs/dapo
algorithm: grpo
advantage_scale: group
steps: 300
max_prompt_tokens: 512
max_new_tokens: 2048
learning_rate: 1.0e-5
group_size: 16
batch_size: 512
mini_batch_size: 128
clip_high: 0.28
resample_flat_groups: true
mask_unfinished: true
