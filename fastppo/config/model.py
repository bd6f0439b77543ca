"""Groups of settings that several commands share. Their docstrings are the help."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import tyro
from transformers import PreTrainedTokenizerBase

from fastppo.config.fields import check_fields, setting
from fastppo.errors import InputError
from fastppo.model import MultiAdapterModel
from fastppo.model.adapters.adapter import DEFAULT_RANK, HeadKind, check_rank
from fastppo.model.families import NetworkChoice
from fastppo.model.placement import QUANTISED, Base, KVDtype

Switch = tyro.conf.DisallowNone[bool | None]
"""--NAME or --no-NAME. With neither, the run chooses."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how the base computes."""

    device: str | None = setting(None, resume="free")
    """cpu, cuda or cuda:N. None is this rank's GPU if there is one."""
    device_map: Literal["auto"] | None = setting(None, resume="free")
    """auto spreads the layers over all cards, for a base that is larger than one."""
    activations: Literal["int8", "float"] | None = None
    """What an int8 base multiplies. None is int8 on a CPU; float is slower and more exact."""
    backend: Literal["reference", "cpu", "triton", "torch", "invariant"] | None = setting(
        None, resume="free"
    )
    """None is the fastest for each op. On a GPU, invariant makes PPO's first ratio exactly 1."""
    kv_dtype: KVDtype | None = setting("auto", chosen=True)
    """Of keys and values on a CPU. auto is float16 with int8 activations, and otherwise float32."""
    network: NetworkChoice = "auto"
    """auto is the fused decoder if it has the model, or else transformers' modules: generic."""
    trust_remote_code: bool = setting(False, resume="free")
    """Run the code that comes with a model which transformers lacks. Read it first."""

    def load(
        self,
        name: str,
        base: Base,
        revision: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> MultiAdapterModel:
        return MultiAdapterModel.from_pretrained(
            name,
            base,
            device=self.device,
            activations=self.activations,
            backend=self.backend,
            device_map=self.device_map,
            revision=revision,
            tokenizer=tokenizer,
            kv_dtype=self.kv_dtype,
            network=self.network,
            trust_remote_code=self.trust_remote_code,
        )


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The shape of a new adapter."""

    per_run: ClassVar[bool] = True

    lora: bool = setting(True, per_run=False)
    """--no-lora trains every weight of a float32 copy, beside a frozen base."""
    lora_rank: int = setting(DEFAULT_RANK, positive=True)
    """The rank of each pair of factors."""
    lora_alpha: float | None = setting(None, positive=True)
    """None is twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """Endings of layer names, such as q_proj v_proj. By default every linear but the head."""

    def __post_init__(self) -> None:
        check_fields(self)
        check_rank(self.lora_rank)
        shape = self.lora_rank, self.lora_alpha, self.lora_targets
        if not self.lora and shape != (DEFAULT_RANK, None, ()):
            raise InputError("--no-lora trains every weight; drop the other --lora flags")

    def add(self, model: MultiAdapterModel, name: str, head: HeadKind, seed: int) -> None:
        alpha = self.lora_alpha
        targets = self.lora_targets or None
        model.add_adapter(
            name, self.lora_rank, alpha=alpha, targets=targets, head=head, seed=seed, lora=self.lora
        )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What the commands that train have in common."""

    model: str = setting(path=True)
    """A name on the Hugging Face Hub, or a folder."""
    out: Path = setting(resume="free")
    """The folder to write. OUT/best is the adapter that does best on the held-out data."""
    resume: bool = setting(False, resume="free")
    """Go on from OUT's checkpoint, or start if there is none."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub. None is an adapter's, or else main."""
    base: Base | None = setting(None, chosen=True)
    """How the frozen weights are stored. None is what the run's adapters were trained on, or else
    int8, or float32 with --no-lora."""
    machine: Machine = Machine()
    lora: Lora = Lora()
    prompt_column: str | None = None
    """The prompts' column, if it has no usual name."""
    encoding: str | None = None
    """Of the text files, such as cp1250. None is detected, and shown."""
    chat_template: Switch = setting(None, chosen=True)
    """Put each plain prompt into the model's chat template, as the user's turn. By default it is,
    unless the run's adapters were trained without."""
    dry_run: bool = setting(False, resume="free")
    """Show the rows as the model will read them, and the memory needed. Writes nothing."""

    def __post_init__(self) -> None:
        if not self.lora.lora and self.base in QUANTISED:
            raise InputError(
                f"--no-lora starts from the base, which {self.base} would round; "
                "use --base float32 or bfloat16"
            )
        check_fields(self)

    @property
    def chosen_base(self) -> Base:
        return self.base or ("int8" if self.lora.lora else "float32")

    def load_model(self, tokenizer: PreTrainedTokenizerBase | None = None) -> MultiAdapterModel:
        """`tokenizer` is the model's own, if that has been loaded already."""
        model = self.machine.load(self.model, self.chosen_base, self.revision, tokenizer)
        if tokenizer is not None:  # loading took it for a stranger's
            model.base_files.found_in(self.model, self.revision, with_tokenizer=True)
        return model
