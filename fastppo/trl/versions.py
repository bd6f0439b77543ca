"""The releases whose meanings these trainers keep."""

from importlib import metadata

from packaging.version import Version

from fastppo.errors import warn_once

_OLDEST = {"trl": "1.20", "transformers": "5.27", "peft": "0.17"}


def check_versions() -> None:
    for name, oldest in _OLDEST.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or Version(found).release < Version(oldest).release:
            raise ImportError(
                f"fastppo.trl needs {name} {oldest} or later, and finds {found or 'none'}; "
                f"run: pip install '{name}>={oldest}'"
            )
    if Version(found := metadata.version("trl")).release[:2] > Version(_OLDEST["trl"]).release:
        warn_once(f"TRL is {found}, and fastppo.trl computes what TRL {_OLDEST['trl']} does")
