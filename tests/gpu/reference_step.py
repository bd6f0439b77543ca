"""The reference GPU step: GRPO with default settings, on random weights of two real shapes."""

from typing import NamedTuple

import tokenizers
import torch
import transformers

import fastppo


def qwen3(width, inner, layers, heads, tied, vocab=151936, kv_heads=8, head_dim=128):
    """With no end token, so that every reply has its full length."""
    return transformers.Qwen3Config(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=40960,
        tie_word_embeddings=tied,
        eos_token_id=None,
        dtype=torch.bfloat16,
    )


class Job(NamedTuple):
    model: transformers.PretrainedConfig
    prompts: int = 16
    prompt_tokens: int = 512
    group: int = 8
    reply_tokens: int = 1024

    def rows(self):
        generator = torch.Generator().manual_seed(0)
        shape = self.prompts, self.prompt_tokens
        return torch.randint(self.model.vocab_size, shape, generator=generator).tolist()

    def tokenizer(self):
        """Each token is spelled as its number."""
        words = {str(token): token for token in range(self.model.vocab_size)}
        model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
        model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=model, model_input_names=["input_ids", "attention_mask"]
        )

    def config(self, **settings):
        return fastppo.PPOConfig(
            algorithm="grpo",
            group_size=self.group,
            batch_size=self.prompts * self.group,
            max_new_tokens=self.reply_tokens,
            **settings,
        )

    def trainer(self, model, **settings):
        model.add_adapter("policy", seed=0)
        return fastppo.PPOTrainer(model, self.config(**settings), reward)


def reward(completion_ids, **_):
    """It differs within every group, so that none is flat."""
    return [float(sum(reply) % 1009) for reply in completion_ids]


JOBS = {
    "1.7b": Job(qwen3(2048, 6144, 28, 16, tied=True)),
    "8b": Job(qwen3(4096, 12288, 36, 32, tied=False)),
    "tiny": Job(qwen3(32, 48, 2, 4, True, vocab=64, kv_heads=2, head_dim=16), 2, 40, 4, 6),
}
