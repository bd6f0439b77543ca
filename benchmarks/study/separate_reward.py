"""A reward model of its own, in float32, which transformers and PEFT run on the text."""

import json
import os
from functools import cache
from pathlib import Path

import peft
import torch
import transformers


@cache
def load():
    folder = Path(os.environ["STUDY_REWARD"])
    notes = json.loads((folder / "fastppo.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(notes["model"])
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        notes["model"], num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload().eval()
    return tokenizer, model, notes


@torch.no_grad()
def score(prompts, replies):
    tokenizer, model, notes = load()
    texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    raw = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
    return (raw + notes["score_bias"] - notes["score_mean"]) / notes["score_spread"]
