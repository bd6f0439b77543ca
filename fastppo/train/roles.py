"""Who takes part in a step beside the policy: the critic, and a teacher."""

from dataclasses import dataclass
from typing import TypeVar

from fastppo.errors import InputError, check_type
from fastppo.model import MultiAdapterModel
from fastppo.model.multi_adapter import REFERENCE

Config = TypeVar("Config")


@dataclass(frozen=True)
class Role:
    """An adapter, on the policy's model or on another."""

    model: MultiAdapterModel
    adapter: str


def _check_trainable(role: Role) -> None:
    if not role.model.adapter(role.adapter).trainable:
        raise InputError(f"the adapter {role.adapter!r} is frozen; load it with trainable=True")


def _check_same_tokens(model: MultiAdapterModel, other: MultiAdapterModel, part: str) -> None:
    ours, theirs = (x.text.vocabulary() or x.vocab_size for x in (model, other))
    if ours != theirs or other.device != model.device:
        raise InputError(
            f"the {part} {other.name} reads each of the policy's tokens, "
            f"so it needs the tokenizer and the device of {model.name}"
        )


def config_for(model: object, config: Config | None, kind: type[Config]) -> Config:
    """Checks a trainer's first two arguments."""
    check_type("model", model, MultiAdapterModel, "a MultiAdapterModel; use its from_pretrained")
    config = kind() if config is None else config
    check_type("config", config, kind, f"a fastppo.{kind.__name__}")
    return config


def check_policy(model: MultiAdapterModel, policy: str) -> None:
    if model.adapter(policy).kind != "value":
        raise InputError(f"{policy!r} has a {model.adapter(policy).kind} head; it is not a policy")
    _check_trainable(Role(model, policy))


def choose_critic(
    model: MultiAdapterModel, policy: str, given: str | MultiAdapterModel | None, needed: bool
) -> Role | None:
    """The policy's own head, another adapter, or the adapter "critic" of a smaller model."""
    if not needed:
        if given is not None:
            raise InputError("this objective has no critic; drop the critic, or use ppo")
        return None
    if isinstance(given, MultiAdapterModel):
        _check_same_tokens(model, given, "critic")
        critic = Role(given, "critic")
    else:
        critic = Role(model, given or policy)
    if critic.model.adapter(critic.adapter).kind == "score":
        raise InputError(f"{critic.adapter!r} is a reward adapter; copy it with head='critic'")
    _check_trainable(critic)
    return critic


def choose_teacher(model: MultiAdapterModel, given: str | MultiAdapterModel | None) -> Role | None:
    if given is None:
        return None
    if isinstance(given, MultiAdapterModel):
        _check_same_tokens(model, given, "teacher")
        return Role(given, REFERENCE)
    if given != REFERENCE and model.adapter(given).kind != "value":
        raise InputError(f"the teacher {given!r} gives no log-probs; name a policy's adapter")
    return Role(model, given)
