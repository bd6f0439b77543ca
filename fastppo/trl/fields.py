"""What becomes of each field of a TRL config: it is honoured, has no effect, or is refused."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from fastppo.errors import InputError

OPTIMIZERS = {
    "adamw_torch": "adam",
    "adamw_torch_fused": "adam",
    "paged_adamw_32bit": "adam",
    "adamw_8bit": "adam8bit",
    "adamw_bnb_8bit": "adam8bit",
    "paged_adamw_8bit": "adam8bit",
}
LOADING = "dtype", "torch_dtype", "revision", "trust_remote_code", "quantization_config"
_LOADING_WITHOUT_EFFECT = "attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache"


class Only(NamedTuple):
    """A field of which some values are refused."""

    fix: str
    accepts: Callable[[Any], object] = lambda value: not value

    @classmethod
    def among(cls, *values: object) -> "Only":
        return cls(f"use {' or '.join(map(repr, values))}", lambda value: value in values)

    @classmethod
    def with_keys(cls, *keys: str) -> "Only":
        return cls(f"it may hold {', '.join(keys)}", lambda value: set(value or ()) <= set(keys))


class FieldTable(NamedTuple):
    """The first two hold names, apart by white space. A field in none must keep its default."""

    honoured: str
    without_effect: str
    """They say how TRL would compute, and not what."""
    limited: Mapping[str, Only]

    def joined(self, other: "FieldTable") -> "FieldTable":
        return FieldTable(
            f"{self.honoured} {other.honoured}",
            f"{self.without_effect} {other.without_effect}",
            {**self.limited, **other.limited},
        )

    @property
    def names(self) -> list[str]:
        return [*self.honoured.split(), *self.without_effect.split(), *self.limited]

    def check(self, args: Any, kind: type) -> None:
        """`kind` is TRL's class. The fields that a script's subclass adds are its own affair."""
        names = self.names
        for field in fields(kind):
            value = getattr(args, field.name)
            if only := self.limited.get(field.name):
                fix = None if only.accepts(value) else only.fix
            else:
                made = field.default_factory
                default = field.default if made is MISSING else made()
                fix = None if field.name in names or value == default else "leave it at its default"
            if fix:
                shown = getattr(value, "value", value)  # of an enum
                raise InputError(
                    f"{kind.__name__} has {field.name}={shown!r}, which fastppo's engine does not "
                    f"compute; {fix}, or use TRL's own trainer"
                )


_SHARDING = Only("start one rank for each card, with no sharding")
EVERY_TRAINER = FieldTable(
    honoured="""
        output_dir per_device_train_batch_size gradient_accumulation_steps num_train_epochs
        max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps weight_decay
        adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed full_determinism use_cpu
        tf32 trust_remote_code remove_unused_columns dataloader_drop_last
        logging_strategy logging_steps logging_first_step log_on_each_node log_level
        log_level_replica disable_tqdm include_num_input_tokens_seen skip_memory_metrics
        report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
        eval_strategy eval_steps eval_delay eval_on_start
        save_strategy save_steps save_total_limit save_only_model save_on_each_node
        enable_jit_checkpoint load_best_model_at_end metric_for_best_model greater_is_better
        ignore_data_skip restore_callback_states_from_checkpoint
        push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push
        hub_revision ddp_backend ddp_timeout
    """,
    without_effect="""
        bf16 fp16 bf16_full_eval fp16_full_eval disable_dropout pad_to_multiple_of use_cache
        activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
        gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode
        use_liger_kernel liger_kernel_config torch_empty_cache_steps auto_find_batch_size
        average_tokens_across_devices label_smoothing_factor label_names logging_nan_inf_filter
        per_device_eval_batch_size prediction_loss_only eval_do_concat_batches
        eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph fsdp_config do_train do_eval do_predict resume_from_checkpoint
        ref_model_mixup_alpha ref_model_sync_steps local_rank
    """,
    limited={
        "optim": Only.among(*OPTIMIZERS),
        "optim_args": Only("drop it"),
        "optim_target_modules": Only("drop it"),
        "model_init_kwargs": Only.with_keys(*LOADING, *_LOADING_WITHOUT_EFFECT),
        "router_aux_loss_coef": Only("set it to 0"),
        "neftune_noise_alpha": Only("drop it"),
        "sync_ref_model": Only("keep the reference fixed"),
        "debug": Only("drop it"),
        "train_sampling_strategy": Only.among("random"),
        "accelerator_config": Only(
            "drop its split_batches and gradient_accumulation_kwargs",
            lambda x: not (x.split_batches or x.gradient_accumulation_kwargs),
        ),
        "deepspeed": _SHARDING,
        "fsdp": _SHARDING,
        "parallelism_config": _SHARDING,
    },
)
