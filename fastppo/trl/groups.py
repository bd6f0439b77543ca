"""TRL's GRPOTrainer and RLOOTrainer."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from fastppo.config.defaults import settled
from fastppo.config.training import PPOConfig
from fastppo.errors import InputError, warn_once
from fastppo.guest.environments import WithTools
from fastppo.model import MultiAdapterModel
from fastppo.model.generate.sampling import Sampling
from fastppo.model.placement import Base
from fastppo.train.batching.prompts import PromptRow, prompt_of
from fastppo.train.ppo import PPOAlgorithm
from fastppo.train.rollout import Rollout
from fastppo.train.samplers import EnvironmentSampler, LocalSampler
from fastppo.trl import figures
from fastppo.trl.fields import EVERY_TRAINER, FieldTable, Only
from fastppo.trl.generations import Generations
from fastppo.trl.losses import LOSS_TYPES, GroupLoss, GRPOLoss, RLOOLoss
from fastppo.trl.prompts import PromptSource
from fastppo.trl.rewards import RewardModel, as_called_by_trl, paired
from fastppo.trl.trainer import EngineTrainer, update_settings

_SAMPLING = "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"
_NO_LIMIT = 1 << 30
_IN_GROUPS = EVERY_TRAINER.joined(
    FieldTable(
        honoured="""
            num_generations num_generations_eval generation_batch_size steps_per_generation
            num_iterations shuffle_dataset temperature top_p top_k min_p chat_template_kwargs
            beta epsilon epsilon_high reward_weights mask_truncated_completions
            log_completions num_completions_to_print log_unique_prompts
        """,
        without_effect="""
            use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url
            vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
            vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size
            use_transformers_continuous_batching transformers_continuous_batching_config
            use_transformers_paged cache_implementation ds3_gather_for_generation log_multimodal
        """,
        limited={
            "max_completion_length": Only("give a number", bool),
            "generation_kwargs": Only.with_keys(*_SAMPLING, "stop_strings"),
            "repetition_penalty": Only.among(1.0),
            "vllm_structured_outputs_regex": Only("drop it"),
        },
    )
)


def _sampling(args: Any) -> tuple[Sampling, tuple[str, ...]]:
    """With the stop strings. As in TRL, a temperature in generation_kwargs only samples."""
    given = {"max_new_tokens": args.max_completion_length, "temperature": args.temperature}
    given |= {"top_k": args.top_k, "top_p": args.top_p, "min_p": args.min_p}
    given |= args.generation_kwargs or {}
    stop = given.pop("stop_strings", None) or ()
    sampling = Sampling(**{name: x for name, x in given.items() if x is not None})
    return sampling, (stop,) if isinstance(stop, str) else tuple(stop)


class _CompletionSampler(LocalSampler):
    """As in TRL: no other column reaches the template, and a completion has no special token."""

    def as_read(self, row: PromptRow) -> PromptRow:
        return prompt_of(row)

    def sample(self, prompts: Sequence[PromptRow], adapter: str, seeds: Sequence[int]) -> Rollout:
        rollout = super().sample(list(map(prompt_of, prompts)), adapter, seeds)
        return replace(rollout, replies=list(map(self.model.text.decode, rollout.reply_ids)))


class _NoEnvironment:
    def reset(self) -> None:
        pass


def _factories(tools: Any, given: Any) -> Any:
    """None if there are no episodes."""
    if not all(map(callable, tools or ())):
        raise InputError("tools must be a list of functions, with type hints and docstrings")
    if not tools:
        return given
    if isinstance(given, Mapping):
        return {name: WithTools(factory, tools) for name, factory in given.items()}
    return WithTools(given or _NoEnvironment, tools)


class _GroupTrainer(EngineTrainer):
    loss_kind: ClassVar[type[GroupLoss]]
    translation: Generations

    def _with_groups(
        self,
        reward_funcs: Any,
        reward_processing_classes: Any,
        optimizers: Sequence[object],
        tools: Any = None,
        environment_factory: Any = None,
        **common: Any,
    ) -> None:
        common["args"] = args = self._checked(common["model"], common["args"], optimizers)
        given = paired(reward_funcs, reward_processing_classes, args)
        if not given and environment_factory is None:
            raise InputError("there is no reward; give reward_funcs")
        factories = _factories(tools, environment_factory)
        prompts = PromptSource(common["train_dataset"], args, environment_factory is not None)
        common["train_dataset"] = prompts.dataset
        sampling, stop = _sampling(args)
        calls = getattr(args, "max_tool_calling_iterations", None)
        config = PPOConfig(
            algorithm="grpo",
            group_size=args.num_generations,
            batch_size=args.generation_batch_size,
            max_new_tokens=sampling.max_new_tokens,
            temperature=args.temperature,
            stop=stop,
            kl_coef=args.beta,
            chat_template_kwargs=args.chat_template_kwargs,
            max_turns=_NO_LIMIT if calls is None else calls + 1,
            tool_timeout=None,
            **update_settings(args),
        )
        if args.use_vllm and args.vllm_mode == "server":
            warn_once("fastppo's engine samples in this process, so the vLLM server is not used")

        def translate(engine: MultiAdapterModel) -> Generations:
            rewards = []
            for reward, tokenizer, weight in given:
                if isinstance(reward, str | nn.Module):
                    reward = RewardModel(reward, tokenizer, args, engine.device)
                called = as_called_by_trl(reward, lambda: self.state, bool(environment_factory))
                rewards.append((called, weight))
            try:
                return on_engine(engine, config, rewards)
            except InputError:  # perhaps for want of memory; any other cause comes again
                if not args.activation_checkpointing:
                    raise
            return on_engine(engine, replace(config, gradient_checkpointing=True), rewards)

        def on_engine(engine: MultiAdapterModel, config: PPOConfig, rewards: Any) -> Generations:
            sampler: LocalSampler
            if factories is None:
                sampler = _CompletionSampler(engine, settled(config))
            else:
                sampler = EnvironmentSampler(engine, settled(config), factories)
            if not rewards and not sampler.rewards:
                raise InputError("there is no reward; give reward_funcs, or a get_reward method")
            loss = self.loss_kind(args)
            algorithm = PPOAlgorithm(engine, config, rewards, objective=loss, sampler=sampler)
            sampler.config, sampler.sampling = algorithm.config, sampling  # with a GPU's sizes
            generations = Generations(algorithm, loss, prompts, args)
            held_out = common["eval_dataset"]
            others = held_out.values() if isinstance(held_out, Mapping) else [held_out]
            for dataset in (prompts.dataset, *others):
                if isinstance(dataset, Sized):
                    generations.check(list(prompts.rows(dataset)))
            return generations

        self.reward_funcs = [reward for reward, _, _ in given]
        self._set_up(translate, with_reference=args.beta != 0, **common)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        last = self.translation.last
        if last and self.args.log_completions and self.is_world_process_zero():
            step = self.state.global_step
            figures.log_completions(last.rollout, last.batch.advantages, self.args, step)


class GRPOTrainer(_GroupTrainer):
    """trl.GRPOTrainer on this engine. `base` is how the frozen weights are stored."""

    _name = "GRPO"
    loss_kind = GRPOLoss
    field_table = _IN_GROUPS.joined(
        FieldTable(
            honoured="""
                delta sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
                vespo_k_neg vespo_lambda_neg entropy_coef off_policy_mask_threshold
                use_bias_correction_kl max_tool_calling_iterations
            """,
            without_effect="""
                cast_lm_head_to_fp32 vllm_importance_sampling_correction
                vllm_importance_sampling_mode vllm_importance_sampling_clip_max
                vllm_importance_sampling_clip_min vllm_importance_sampling_cap
                entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
            """,
            limited={
                "loss_type": Only.among(*LOSS_TYPES),
                "importance_sampling_level": Only.among("token", "sequence"),
                "scale_rewards": Only.among("group", "batch", "none"),
                "multi_objective_aggregation": Only.among(
                    "sum_then_normalize", "normalize_then_sum"
                ),
                "top_entropy_quantile": Only.among(1.0),
                "use_adaptive_entropy": Only("use a fixed entropy_coef"),
                "log_completions_hub_repo": Only("upload the folder completions/ yourself"),
            },
        )
    )

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Sequence[object] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., object]] | None = None,
        rollout_func: None = None,
        environment_factory: Any = None,
        *,
        base: Base | None = None,
    ) -> None:
        if rollout_func is not None:
            raise InputError(
                "rollout_func would sample in place of fastppo's engine; use tools or "
                "environment_factory, a fastppo.Sampler in fastppo.PPOTrainer, or TRL's own trainer"
            )
        self._with_groups(
            reward_funcs,
            reward_processing_classes,
            optimizers,
            tools,
            environment_factory,
            model=model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            quantization_config=quantization_config,
            peft_config=peft_config,
            base=base,
        )


class RLOOTrainer(_GroupTrainer):
    """trl.RLOOTrainer on this engine. `base` is how the frozen weights are stored."""

    _name = "RLOO"
    loss_kind = RLOOLoss
    field_table = _IN_GROUPS.joined(FieldTable("normalize_advantages reward_clip_range", "", {}))

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: Sequence[object] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        base: Base | None = None,
    ) -> None:
        self._with_groups(
            reward_funcs,
            reward_processing_classes,
            optimizers,
            model=model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            quantization_config=quantization_config,
            peft_config=peft_config,
            base=base,
        )
