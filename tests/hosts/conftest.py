import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report each use
