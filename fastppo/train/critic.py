"""Which adapter gives the values, and how it shares the optimiser with the policy."""

from dataclasses import dataclass

from fastppo.errors import InputError
from fastppo.model import MultiAdapterModel
from fastppo.train.config import LORA_RATE, PPOConfig
from fastppo.train.optimizer import Optimizer
from fastppo.train.sharding import optimizer_for


@dataclass(frozen=True)
class Critic:
    """The adapter that gives the values: the policy itself, another, or one on a smaller model."""

    model: MultiAdapterModel
    adapter: str


def choose_critic(
    model: MultiAdapterModel, policy: str, given: str | MultiAdapterModel | None, algorithm: str
) -> Critic | None:
    if given is not None and algorithm != "ppo":
        raise InputError(f"{algorithm} has no critic; drop the critic, or use ppo")
    if model.adapter(policy).kind != "value":
        raise InputError(f"{policy!r} has a {model.adapter(policy).kind} head; it is not a policy")
    if isinstance(given, MultiAdapterModel):
        critic = Critic(given, "critic")
        vocabularies = [
            x.tokenizer.get_vocab() if x.tokenizer else x.vocab_size for x in (model, given)
        ]
        if vocabularies[0] != vocabularies[1] or given.device != model.device:
            raise InputError(
                f"the critic {given.name} gives a value for each of the policy's tokens, "
                f"so it needs the tokenizer and the device of {model.name}"
            )
    else:
        critic = Critic(model, given or policy)
    if critic.model.adapter(critic.adapter).kind == "score":
        raise InputError(f"{critic.adapter!r} is a reward adapter; copy it with head='critic'")
    for owner, name in ((model, policy), (critic.model, critic.adapter)):
        if not owner.adapter(name).trainable:
            raise InputError(f"the adapter {name!r} is frozen; load it with trainable=True")
    return critic if algorithm == "ppo" else None


def actor_critic_optimizer(
    model: MultiAdapterModel, policy: str, critic: Critic | None, config: PPOConfig
) -> Optimizer:
    actor = model.adapter(policy)
    valuer = critic.model.adapter(critic.adapter) if critic else actor
    apart = valuer is not actor
    for_values = valuer.parameters() if apart else [actor.head_weight, actor.head_bias]
    rate = config.critic_learning_rate
    if rate is None:  # a head needs a LoRA's rate, which is far above that of whole weights
        rate = config.rate_for(actor) if actor.network is None else LORA_RATE
    return optimizer_for(config, [(actor.factors, config.rate_for(actor)), (for_values, rate)])
