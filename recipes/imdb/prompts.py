"""Writes the first words of each review as a prompt: python prompts.py [SOURCE]."""

import json
import sys
from pathlib import Path

from fastppo.data import read_texts

WORDS = 5

(source,) = sys.argv[1:] or ["hf:stanfordnlp/imdb:train"]
starts = (" ".join(row["text"].split()[:WORDS]) for row in read_texts(source).rows)
out = Path("runs/imdb/prompts.jsonl")
out.parent.mkdir(parents=True, exist_ok=True)
out.write_text("".join(json.dumps({"prompt": start}) + "\n" for start in starts))
