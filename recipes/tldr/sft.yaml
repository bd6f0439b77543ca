# Checked by a step on a tiny model of this family. Not run at full size.
model: EleutherAI/pythia-1b-deduped
examples: hf:trl-lib/tldr:train
out: runs/tldr/sft
batch_size: 128
max_length: 576
schedule: cosine
