# Checked by a step on a tiny model. Not run at full size.
model: Qwen/Qwen2.5-1.5B-Instruct
prompts: hf:trl-lib/DeepMath-103K:train
reward: python:recipes/dapo/reward.py:correct
out: runs/gspo
algorithm: grpo
advantage_scale: group
steps: 300
max_prompt_tokens: 512
max_new_tokens: 2048
learning_rate: 1.0e-5
batch_size: 256
mini_batch_size: 64
loss: gspo
aggregation: reply
# A mean over a whole reply moves far less than one token does.
clip: 3.0e-4
clip_high: 4.0e-4
