# Checked by a step on a tiny model of this family. Not run at full size.
model: models/opt-1.3b
examples: hf:Dahoas/rm-static::train[:20%]
reply_column: chosen
out: runs/deepspeed-chat/sft
batch_size: 64
epochs: 2
schedule: cosine
