"""The trainers' settings. Their docstrings are the command line's help."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import torch

from fastppo.config.fields import check_fields, setting
from fastppo.errors import InputError
from fastppo.model.adapters.adapter import Adapter
from fastppo.model.generate.sampling import Sampling
from fastppo.ops.arguments import check_discounts
from fastppo.ops.policy_loss import Aggregation, LossKind, ratio_bounds
from fastppo.text import check_variables

Schedule = Literal["constant", "linear", "cosine"]
AdvantageScale = Literal["auto", "group", "batch", "none", "mean"]
JunkKind = Literal["repeated", "empty", "cut-off", "off-topic"]
LORA_RATE, FULL_RATE = 3e-4, 2e-5
_BATCH, _GROUP = 32, 8
_ROWS_IN_FLIGHT = 64
_FEWEST_REWARD_UPDATES, _MOST_REWARD_EPOCHS = 40, 4
_IN_GROUPS = "grpo", "rloo"
_WITH_A_TEACHER = ("distill",)
_LONGEST_REPLY = 2**24


def in_steps(count_or_share: float, steps: int) -> int:
    return math.ceil(count_or_share * steps if count_or_share < 1 else count_or_share)


class BatchSizes(NamedTuple):
    """In replies."""

    group: int
    batch: int
    update: int


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    learning_rate: float | None = setting(None, positive=True, resume="lower")
    """Adam's step size. None is 3e-4 for LoRA, and 2e-5 for all weights."""
    schedule: Schedule = "constant"
    """How the learning rate falls towards 0 over the run."""
    warmup_steps: float = setting(0, share=True)
    """Steps over which the learning rate first rises. Below 1, their share of the run."""
    optimizer: Literal["adam", "adam8bit"] = "adam"
    """adam8bit is bitsandbytes', with a quarter of the state."""
    weight_decay: float = 0.0
    """AdamW's, on matrices: biases, norms and heads have none. With LoRA it pulls to the base."""
    adam_betas: tuple[float, float] = (0.9, 0.999)
    """How slowly Adam's averages of the gradient and of its square move."""
    adam_epsilon: float = setting(1e-8, positive=True)
    """Added to the root of that second average."""
    zero2: bool = setting(False, resume="free")
    """Shard the gradients and Adam's state over the ranks, with DeepSpeed's ZeRO-2."""
    max_grad_norm: float = 1.0
    """The gradient's norm is clipped to this, the policy's and the critic's apart; 0 is off."""
    micro_batch_tokens: int | None = setting(None, positive=True, resume="free", in_eval=True)
    """The most tokens in a pass; it bounds memory, not the result. None suits the device."""
    micro_batch_size: int | None = setting(None, positive=True, resume="free")
    """Also bound a pass to this many rows."""
    gradient_checkpointing: bool = setting(False, resume="free")
    """Recompute each layer in backward: far less memory, one more forward pass. A GPU that has
    too little memory without it turns this on."""
    seed: int = setting(0, most=2**64 - 1, in_eval=True)
    """Fixes the data order, the sampling and new adapters."""
    chat_template_kwargs: dict[str, Any] | None = setting(None, chosen=True, in_eval=True)
    """For the chat template, such as '{"enable_thinking": false}'. A row's own win over them."""

    def __post_init__(self) -> None:
        check_fields(self)
        check_variables(self.chat_template_kwargs)
        betas = self.adam_betas
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        if not is_pair or not all(isinstance(x, int | float) and 0 <= x < 1 for x in betas):
            raise InputError(f"adam_betas is {betas!r}, but must be two numbers from 0 to below 1")

    def rate_for(self, adapter: Adapter) -> float:
        return self.learning_rate or (LORA_RATE if adapter.is_lora else FULL_RATE)

    def pass_tokens(self, device: torch.device) -> int:
        """A CPU is fastest on what stays in its caches; a trainer fits a GPU's to its memory."""
        return self.micro_batch_tokens or (256 if device.type == "cpu" else 2048)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(UpdateConfig):
    """A setting that is None follows the job. A trainer's `config` has the values that it chose."""

    per_run: ClassVar[bool] = True

    algorithm: Literal["ppo", "grpo", "rloo", "distill"] = "ppo"
    """grpo and rloo need no critic: they compare replies to one prompt. distill needs a teacher."""
    group_size: int | None = setting(None, chosen=True)
    """Replies to each prompt, for grpo and rloo. None is 8, or what divides the batch."""
    steps: int = setting(40, positive=True, resume="recorded")
    """Rounds of sampling and optimising."""
    batch_size: int | None = setting(None, chosen=True, positive=True, most=2**20)
    """Replies sampled in a step, over all ranks. None is 32, rounded up to whole groups."""
    mini_batch_size: int | None = setting(None, chosen=True, positive=True)
    """Replies in one update. None is the batch for grpo and rloo, and otherwise half of it."""
    epochs: int | None = setting(None, chosen=True, positive=True)
    """Passes over each batch. None is 1 for grpo and rloo, and otherwise 2."""
    split_groups: bool = setting(False, chosen=True)
    """Shuffle single replies into mini-batches, in place of whole groups."""

    max_new_tokens: int | None = setting(None, chosen=True, most=_LONGEST_REPLY, in_eval=True)
    """The longest reply. None is 512 where a reply has an end to reach, and 20 to continue text."""
    min_new_tokens: int = setting(0, in_eval=True)
    """End tokens are banned until a reply is this long."""
    max_prompt_tokens: int | None = setting(None, positive=True, in_eval=True)
    """Longer prompts lose their start. None refuses a prompt that does not fit the context."""
    temperature: float | None = setting(None, chosen=True, in_eval=True)
    """Used in sampling, scoring and training alike. None is 1, or in a command with a calibrated
    reward adapter, 0.7."""
    top_k: int = setting(0, in_eval=True)
    """Sample from this many likeliest tokens; 0 is off. Biases the KL estimate."""
    top_p: float = setting(1.0, in_eval=True)
    """Sample from this much probability; 1 is off. Biases the KL estimate."""
    min_p: float = setting(0.0, in_eval=True)
    """Sample from tokens with at least this share of the likeliest one's probability; 0 is off."""
    stop: tuple[str, ...] = setting((), in_eval=True)
    """Strings that end a reply."""
    generation_batch_size: int | None = setting(None, positive=True, resume="free", in_eval=True)
    """The most replies sampled at once; it changes at most a GPU's rounding. None is 64; for
    training, 256 in a very small model, and on a GPU what its memory holds."""
    kv_cache_gb: float | None = setting(None, positive=True, resume="free", in_eval=True)
    """Their cache's bound, which changes no result. None is half of the free memory."""
    keep_activations_gb: float | None = setting(None, resume="free")
    """On the CPU: the bound on what generation keeps, so that the first update needs no forward
    pass. The result is the same. None is a third of the free memory, or 0 with checkpointing."""

    kl_coef: float | None = setting(None, chosen=True)
    """The penalty for each nat of KL from the reference; the starting value if adaptive.
    None is 0.1 for a calibrated reward adapter, 0 for grpo and rloo with no learned reward,
    and otherwise 0.05."""
    kl_kind: Literal["k1", "k2", "k3", "abs", "full"] = setting("k1", in_eval=True)
    """The per-token KL in that penalty. Only k1 and full (exact) give the KL's true gradient."""
    adaptive_kl_target: float | None = setting(None, positive=True, only_for=("ppo", *_IN_GROUPS))
    """Adapt kl_coef so that the KL of a reply approaches this. None keeps it fixed."""
    adaptive_kl_horizon: int = setting(10_000, positive=True)
    """Replies over which that adaptation acts."""
    target_kl: float | None = setting(None, positive=True)
    """End a step's updates once the policy's per-token KL from the sampler is 1.5 times this."""

    score_scaling: Literal["none", "scale", "normalize"] = "none"
    """scale divides scores by their running spread; normalize first subtracts their mean."""
    score_clip: float | None = setting(None, positive=True)
    """Clip scores to plus or minus this, after scaling."""
    missing_end_penalty: float = 0.0
    """Subtracted from the score of a reply that hit the length limit, after clipping."""
    mask_unfinished: bool = False
    """Leave replies that hit the length limit out of the loss. Their scores still count."""

    gamma: float = setting(1.0, only_for=("ppo",))
    """GAE's discount."""
    lam: float = setting(0.95, only_for=("ppo",))
    """GAE's lambda."""
    whiten: Literal["batch", "mini-batch"] = setting("batch", only_for=("ppo",))
    """Over what the advantages are whitened."""
    loss: LossKind = "clip"
    """gspo clips one ratio for each reply. cispo caps each token's, and keeps its gradient."""
    clip: float = 0.2
    """The probability ratio is held to 1 plus or minus this."""
    clip_high: float | None = None
    """The ratio's upper bound is 1 plus this; None is clip. For cispo the cap itself; None is 5."""
    aggregation: Aggregation = "token"
    """The loss is a mean over tokens, of each reply's mean, or over replies x max_new_tokens."""
    value_clip: float | None = setting(0.2, only_for=("ppo",))
    """The same for a value's change; None is off."""
    value_coef: float = setting(0.1, only_for=("ppo",))
    """The value loss's weight."""
    entropy_coef: float = 0.0
    """The entropy bonus's weight."""
    importance_cap: float | None = setting(None, positive=True)
    """Where the sampler's log-probs differ from ours, weight tokens by the ratio, up to this."""
    importance_level: Literal["token", "reply"] = setting("token", needs="importance_cap")
    """Whose ratio importance_cap bounds: each token's, or the product over its reply."""
    importance_mode: Literal["truncate", "mask"] = setting("truncate", needs="importance_cap")
    """A ratio above importance_cap is cut to it, or its weight is 0."""

    critic_learning_rate: float | None = setting(None, only_for=("ppo",), resume="lower")
    """For the value head or the critic. None is learning_rate with LoRA, and 3e-4 without."""
    critic_warmup_steps: float = setting(0, only_for=("ppo",), share=True)
    """Steps at the start in which only the critic learns. Below 1, their share of the run."""
    ema_decay: float | None = None
    """Keep a moving average of the policy, updated each step (0.992, say)."""
    pretrain_coef: float = 0.0
    """The weight of a language-modelling loss on the pretraining texts."""
    pretrain_max_tokens: int = setting(128, positive=True)
    """The window taken from each of those texts."""

    advantage_scale: AdvantageScale = setting("auto", chosen=True, only_for=("grpo",))
    """Whose spread of scores divides grpo's advantages. With mean (MaxRL), the group's mean does,
    and no score may be below 0. auto is mean if a step's scores are all 0 or 1, or else group."""
    resample_flat_groups: bool = setting(False, only_for=_IN_GROUPS)
    """Replace each group whose scores are all equal with that of another prompt."""
    resample_rounds: int = setting(3, positive=True, needs="resample_flat_groups")
    """The most times that a step samples again for them."""

    reward_timeout: float | None = setting(None, chosen=True, resume="free", in_eval=True)
    """Seconds for a call of a reward function, or of an environment's reset or get_reward. 0 is no
    limit. None is 600 for every 256 replies in a worker process, and otherwise no limit."""
    max_turns: int = setting(8, positive=True, in_eval=True)
    """With an environment: the most turns of the policy's in one reply."""
    tool_timeout: float | None = setting(60.0, positive=True, resume="free", in_eval=True)
    """Seconds that a turn's tool calls may take. None runs them in the main thread, in turn."""

    def __post_init__(self) -> None:
        super().__post_init__()
        longest = _LONGEST_REPLY if self.max_new_tokens is None else self.max_new_tokens
        if self._sampling(longest).temperature == 0:
            raise InputError("temperature is 0, but must be above 0: a policy learns by exploring")
        check_discounts(self.gamma, self.lam)
        sizes = self.sizes()
        if (self.micro_batch_size or 0) > sizes.update:
            raise InputError(
                f"micro_batch_size is {self.micro_batch_size}, "
                f"but must not exceed the mini-batch of {sizes.update}"
            )
        if self.adaptive_kl_target and self.kl_coef == 0:
            raise InputError("adaptive_kl_target scales kl_coef, so kl_coef must start above 0")
        if self.adaptive_kl_target and sizes.batch > self.adaptive_kl_horizon:
            raise InputError(
                "adaptive_kl_horizon counts replies, so it must be at least batch_size"
            )
        if self.ema_decay is not None and self.ema_decay >= 1:
            raise InputError(f"ema_decay is {self.ema_decay}, but must be below 1")
        ratio_bounds(self.loss, self.clip, self.clip_high)
        goes_below_0 = self.missing_end_penalty or self.score_scaling == "normalize"
        if self.advantage_scale == "mean" and goes_below_0:
            raise InputError(
                "advantage_scale 'mean' needs scores of 0 or more; "
                "drop missing_end_penalty and score_scaling 'normalize'"
            )
        if self.distils and self.kl_coef:
            raise InputError(f"{self.algorithm} has no KL penalty; drop kl_coef")

    def sizes(self, group: int | None = None) -> BatchSizes:
        """Those that are not set give way to those that are. `group` is an objective's own."""
        group = group or (self._group_size() if self.algorithm in _IN_GROUPS else 1)
        unit = math.lcm(group, self.mini_batch_size or 1)
        batch = self.batch_size or -(-_BATCH // unit) * unit
        half = -(-batch // 2)
        update = self.mini_batch_size or (batch if group > 1 else half)
        if batch % update and update != half:
            raise InputError(
                f"mini_batch_size is {update}, but must divide batch_size, which is {batch}"
            )
        if self.mini_batch_size and update % group and not self.split_groups:
            raise InputError(
                f"mini_batch_size is {update}, which would split groups of {group}; make it a "
                "multiple of that (micro_batch_tokens bounds the memory), or set split_groups"
            )
        return BatchSizes(group, batch, update)

    def _group_size(self) -> int:
        size = self.group_size
        if size is None:
            whole = math.gcd(
                self.batch_size or 0, 0 if self.split_groups else self.mini_batch_size or 0
            )
            size = next((x for x in range(_GROUP, 1, -1) if whole % x == 0), whole)
        if size < 2 or (self.batch_size or 0) % size:
            raise InputError(
                f"group_size is {size}, but must be 2 or more "
                f"and divide batch_size, which is {self.batch_size or _BATCH}"
            )
        return size

    def _sampling(self, longest: int) -> Sampling:
        given = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        given["temperature"] = 1.0 if self.temperature is None else self.temperature
        return Sampling(**given | {"max_new_tokens": longest})

    @property
    def rows_in_flight(self) -> int:
        return self.generation_batch_size or _ROWS_IN_FLIGHT

    @property
    def distils(self) -> bool:
        return self.algorithm in _WITH_A_TEACHER


@dataclass(frozen=True, kw_only=True)
class SFTConfig(UpdateConfig):
    schedule: Schedule = "linear"
    """How the learning rate falls towards 0 over the run."""
    epochs: int | None = setting(None, chosen=True, positive=True, resume="recorded")
    """Passes over the data. None is 1."""
    max_steps: int | None = setting(None, positive=True, resume="recorded")
    """Stop after this many updates."""
    batch_size: int = setting(8, positive=True, most=2**20)
    """Examples or pairs in one update."""
    max_length: int = setting(2048, chosen=True)
    """Tokens in a prompt and its reply. A longer prompt loses its start, a reply its end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 4:
            raise InputError(f"max_length is {self.max_length}, but must be 4 or more")

    def epochs_for(self, count: int) -> int:
        return self.epochs or 1


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SFTConfig):
    learning_rate: float = setting(1e-3, positive=True, resume="lower")
    """Adam's step size. At a third of this, a few hundred pairs teach GPT-2 nothing."""
    epochs: int | None = setting(None, chosen=True, positive=True, resume="recorded")
    """Passes over the pairs. None is 1, or up to 4 where that is needed for 40 updates."""
    junk: tuple[JunkKind, ...] = setting(get_args(JunkKind), chosen=True)
    """Kinds of junk reply that each update also learns to reject. With none named, it is off."""
    junk_share: float = setting(0.5, positive=True, most=16, needs="junk")
    """How many junk pairs are made for each real one."""
    every_token: bool = setting(True, chosen=True)
    """Also compare two replies at each token after they part, so that a reply which was cut off,
    or is shorter than those of the pairs, gets a score that means something."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.junk, str) or not set(self.junk) <= set(get_args(JunkKind)):
            raise InputError(f"junk is {self.junk!r}, but must list some of {get_args(JunkKind)}")

    def epochs_for(self, count: int) -> int:
        needed = math.ceil(_FEWEST_REWARD_UPDATES / math.ceil(count / self.batch_size))
        return self.epochs or min(needed, _MOST_REWARD_EPOCHS)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SFTConfig):
    learning_rate: float | None = setting(None, chosen=True, positive=True, resume="lower")
    """Adam's step size. None is 1e-4 for LoRA, and 2e-6 for all weights."""
    beta: float = setting(0.1, positive=True)
    """A higher one holds the policy nearer to its reference."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """sigmoid is DPO's. ipo draws the gap of the mean log-ratios to 1 / (2 beta), not beyond."""

    def rate(self, lora: bool) -> float:
        return self.learning_rate or (1e-4 if lora else 2e-6)
