"""TRL's trainers on this engine. They take TRL's arguments, and TRL's own config objects."""

from fastppo.trl.versions import check_versions

check_versions()

from fastppo.trl.dpo import DPOTrainer  # noqa: E402
from fastppo.trl.groups import GRPOTrainer, RLOOTrainer  # noqa: E402

__all__ = ["DPOTrainer", "GRPOTrainer", "RLOOTrainer"]
