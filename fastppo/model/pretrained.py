"""Finds a model's config, tokenizer and weight files, on disk or on the Hugging Face Hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from fastppo.errors import FastppoError, InputError, first_line

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns the many errors of fetching and parsing a model into one of ours."""
    try:
        yield
    except FastppoError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        advice = (
            "check that the folder holds a whole Hugging Face model"
            if Path(name).exists()
            else "give a local folder, or a name on huggingface.co that you can reach"
        )
        raise InputError(
            f"cannot load the model {name!r}: {advice} ({first_line(error)})"
        ) from error


def find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def load_config(name: str) -> Any:
    if (Path(name) / "adapter_config.json").exists() and not (Path(name) / "config.json").exists():
        raise InputError(f"{name} holds an adapter, not a model; give the model that it adapts")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_tokenizer(name: str) -> Any:
    """None for a model that has none, which then works on token ids alone."""
    if not any(find(name, file) for file in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def listed_end_tokens(name: str) -> Any:
    path = find(name, "generation_config.json")
    return json.loads(Path(path).read_bytes()).get("eos_token_id") if path else None


def weight_files(name: str) -> list[str]:
    if single := find(name, "model.safetensors"):
        return [single]
    if index := find(name, "model.safetensors.index.json"):
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return [cached_file(name, shard) for shard in shards]
    raise InputError(
        f"{name} has no safetensors weights, and fastppo does not unpickle files; if you trust "
        "them, load the model with transformers, call save_pretrained, and use that folder"
    )
