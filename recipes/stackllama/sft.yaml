# Checked by a step on a tiny model of this family. Not run at full size.
model: huggyllama/llama-7b
examples: hf:lvwerra/stack-exchange-paired::train[:100000]
prompt_column: question
reply_column: response_j
out: runs/stackllama/sft
batch_size: 32
max_length: 1024
learning_rate: 1.0e-4
schedule: cosine
warmup_steps: 100
gradient_checkpointing: true
