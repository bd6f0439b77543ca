"""What is known of a model before its weights are loaded."""

from typing import NamedTuple

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from fastppo import hub
from fastppo.config.model import ModelSettings
from fastppo.model.families import Blueprint, blueprint_of
from fastppo.model.io import pretrained
from fastppo.text import Text, load_tokenizer


class Outline(NamedTuple):
    config: PretrainedConfig
    blueprint: Blueprint
    text: Text
    tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def of(cls, job: ModelSettings) -> "Outline":
        trusted = job.machine.trust_remote_code
        with hub.loading(job.model, job.revision):
            config = pretrained.load_config(job.model, job.revision, trusted)
            blueprint = blueprint_of(config, job.machine.network)
            generation = pretrained.generation_settings(job.model, job.revision)
            tokenizer = load_tokenizer(job.model, job.revision, trusted)
        listed_ends = blueprint.end_tokens, generation.get("eos_token_id")
        text = Text(tokenizer, job.model, listed_ends, blueprint.continues_text)
        return cls(config, blueprint, text, tokenizer)
