# Checked by a step on a tiny model of this family. Not run at full size.
model: openai-community/gpt2
prompts: runs/imdb/prompts.jsonl
sft: runs/imdb/sft
reward: classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
out: runs/imdb/ppo
steps: 100
batch_size: 128
mini_batch_size: 64
max_new_tokens: 24
schedule: linear
kl_coef: 0.1
