"""The adapters that a run begins with: its policy, its reference and its critic."""

from dataclasses import asdict, dataclass
from pathlib import Path

from fastppo import run_files
from fastppo.commands.inputs.stored_policy import StoredPolicy, policy_settings, reference_of
from fastppo.commands.train.settings import TrainSettings
from fastppo.config.model import Lora
from fastppo.errors import InputError, log
from fastppo.model import MultiAdapterModel
from fastppo.model.multi_adapter import REFERENCE
from fastppo.runs.folder import RunFolder
from fastppo.runs.record import as_json
from fastppo.train import Distillation


@dataclass(frozen=True)
class Start:
    policy: Path | None
    """None is a copy of the reference, or else a new adapter."""
    reference: Path | None
    """None is the bare base."""

    @classmethod
    def of(cls, settings: TrainSettings, folder: RunFolder) -> "Start":
        """A resumed run has its own copies, whatever has become of the folders it began from."""
        resuming = settings.resume and folder.checkpoint.exists()
        reference = reference_of(settings, settings.sft, folder)
        policy = None
        if settings.start_from and resuming and not settings.start_from.exists():
            policy = folder.path / run_files.POLICY
        elif settings.start_from:
            earlier = StoredPolicy(policy=settings.start_from)
            policy = earlier.folder
            _check_shape(settings.lora, earlier)
            reference = reference or earlier.reference
        start = cls(policy, reference)
        for adapter in start.folders:
            policy_settings(adapter)
        return start

    @property
    def folders(self) -> list[Path]:
        return [path for path in (self.policy, self.reference) if path]

    def add_policy(self, settings: TrainSettings, model: MultiAdapterModel) -> None:
        any_base = settings.rewards.any_base
        if self.reference:
            model.load_adapter(REFERENCE, self.reference, any_base=any_base)
        if self.policy:
            model.load_adapter("policy", self.policy, trainable=True, any_base=any_base)
        elif self.reference:
            model.copy_adapter(REFERENCE, "policy")
        else:
            settings.lora.add(model, "policy", "value", settings.ppo.seed)


def _check_shape(lora: Lora, earlier: StoredPolicy) -> None:
    """The earlier run's own flags pass, since its config may be the new run's."""
    stored = earlier.run_settings()
    is_full = bool(policy_settings(earlier.folder)[1].get("full"))
    if is_full == lora.lora:
        kind, fix = ("fully trained", "add") if is_full else ("a LoRA adapter", "drop")
        raise InputError(f"{earlier.folder} is {kind}; {fix} --no-lora")
    given = as_json(asdict(lora))
    if lora != Lora(lora=lora.lora) and any(stored.get(name) != x for name, x in given.items()):
        raise InputError(
            "with --start-from the policy has that adapter's shape; drop the --lora flags"
        )


def add_critic(settings: TrainSettings, model: MultiAdapterModel) -> str | MultiAdapterModel | None:
    if settings.critic_model:
        critic = settings.machine.load(settings.critic_model, settings.chosen_base)
        Lora(lora_rank=settings.lora.lora_rank).add(critic, "critic", "critic", settings.ppo.seed)
        return critic
    if settings.critic == "reward":
        model.copy_adapter("reward", "critic", head="critic")
        return "critic"
    return None


def compare_rendering(settings: TrainSettings) -> None:
    """An adapter that learned from prompts rendered one way is about to read them another."""
    given = {
        "chat_template": settings.chat_template,
        "chat_template_kwargs": settings.ppo.chat_template_kwargs or None,
    }
    for adapter in (settings.sft, settings.start_from, *settings.rewards.folders):
        stored = StoredPolicy(policy=adapter).run_settings() if adapter else {}
        for name, now in given.items():
            if (before := stored.get(name, now)) != now:
                log.warning(
                    "%s was trained with %s=%s, and this run has %s; give both the same --%s",
                    *(adapter, name, before, now, name.replace("_", "-")),
                )


def distillation(settings: TrainSettings, model: MultiAdapterModel) -> Distillation | None:
    """Loads the teacher, if there is one."""
    if settings.teacher is None:
        return None
    if settings.teacher.startswith("adapter:"):
        folder = Path(settings.teacher.removeprefix("adapter:"))
        model.load_adapter("teacher", folder, any_base=settings.rewards.any_base)
        return Distillation(settings.ppo, "teacher")
    return Distillation(settings.ppo, settings.machine.load(settings.teacher, settings.chosen_base))
