# Checked by a step on a tiny model of this family. Not run at full size.
model: openai-community/gpt2
examples: hf:stanfordnlp/imdb:train
out: runs/imdb/sft
batch_size: 32
max_length: 256
