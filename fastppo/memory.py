"""The process's memory, on the CPU and on a GPU."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fastppo.errors import warn_once

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
KEEP_ALL_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
"""The environment in which a peer, whose tensors are larger than ours, keeps freed memory too."""
IDLE_SHARE = 1 / 8
_HUGE_PAGE = 2 << 20
_ROOT = Path("/")
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}
"""By the controllers that version 2 and version 1 name."""


def keep_freed_memory() -> None:
    """Asks glibc not to give back each pass's activations, only to fault them in again.

    Any malloc setting in the environment is left to stand.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def keep_all_memory() -> None:
    """For a process that times peers: `KEEP_ALL_MEMORY`, though it has started already."""
    if platform.libc_ver()[0] == "glibc":
        os.environ.update(KEEP_ALL_MEMORY)  # which `keep_freed_memory` leaves to stand
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Gives back the holes that temporaries have left between lasting tensors in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """Under the limit of this process's group and of each above it, as a container sets them.

    Files' idle pages count as room, since the kernel frees them first.
    """
    listing = _ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CONTROL_GROUPS:
            continue
        mount, limit, used, idle = _CONTROL_GROUPS[controllers]
        for level in (Path(group), *Path(group).parents):
            folder = _ROOT / mount / level.relative_to("/")
            if (folder / limit).exists() and (most := (folder / limit).read_text()) != "max\n":
                # gVisor has no such file.
                stats = "".join(x.read_text() for x in folder.glob("memory.stat"))
                files = sum(map(int, re.findall(rf"^{idle} (\d+)", stats, re.MULTILINE)))
                yield max(0, int(most) - int((folder / used).read_text()) + files)


class Arena:
    """Bytes of the host's that cost nothing until they are written, and nothing more once idle."""

    def __init__(self, size: int) -> None:
        self._map = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
        self._advise("MADV_HUGEPAGE")
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8, count=size)

    def give_back(self) -> None:
        """The system may take the pages. Those that it leaves need no fault when written again."""
        self._advise("MADV_FREE")

    def _advise(self, name: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system has each
            self._map.madvise(getattr(mmap, name))


def card_memory(device: torch.device) -> int:
    """All of a card's bytes. With no card at hand, as in a dry run, those of a common one."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_properties(device).total_memory
    return 24 * 10**9


def idle_allowance(device: torch.device) -> int:
    """The most of a card that one thing may take up while it only waits to be used again."""
    return int(IDLE_SHARE * card_memory(device))


def waits_on_host(size: float, device: torch.device) -> bool:
    """Whether that many bytes of layers' inputs leave a card until backward needs them."""
    return device.type != "cpu" and size > idle_allowance(device)


def saving(x: torch.Tensor, layers: int) -> contextlib.AbstractContextManager[object]:
    """For a checkpointed layer whose input is `x`."""
    if not waits_on_host(layers * x.nbytes, x.device):
        return contextlib.nullcontext()
    warn_once(
        "a pass is so long that its layers' inputs wait in the host's memory, which is slower"
    )
    return torch.autograd.graph.save_on_cpu()


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def peak_memory(device: torch.device) -> int:
    """The process's highest use so far: of the GPU if there is one, or else resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return _status("VmHWM")
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextlib.contextmanager
def extra_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Yields a function that gives the peak since then, above the use then.

    It gives None where the peak cannot be reset. Resetting also affects `peak_memory`.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        start = torch.cuda.memory_allocated(device)
    else:
        try:
            ctypes.CDLL(None).malloc_trim(0)  # or freed blocks would hide the new ones
            Path("/proc/self/clear_refs").write_text("5")
        except (OSError, AttributeError, TypeError):
            yield lambda: None
            return
        start = _status("VmRSS")
    yield lambda: max(peak_memory(device) - start, 0)
