"""What this machine has, and how much of it this process uses."""

import os
import platform
import re
import sys
from pathlib import Path

import psutil

# Files of a container's memory limit, use and statistics, under cgroup v2 and v1.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
_SYSTEM_BYTES = 3 << 30  # what a desktop with a browser takes


def cpu_name() -> str:
    name = _field(Path("/proc/cpuinfo"), r"model name\s*: (.+)")
    return name or platform.processor() or platform.machine()


def cpu_features() -> set[str]:
    """Instruction sets as Linux names them; empty on other systems."""
    return set((_field(Path("/proc/cpuinfo"), r"(?:flags|Features)\s*: (.+)") or "").split())


def usable_cpus() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


def free_memory() -> int:
    """Bytes that this process could still take, also inside a container with a limit."""
    free = psutil.virtual_memory().available
    for limit_file, used_file, statistics in _CGROUP_FILES:
        limit, used = (_field(_CGROUP / name, r"(\d+)") for name in (limit_file, used_file))
        if limit and used:
            cached = (  # the kernel gives cached files back on demand
                _field(_CGROUP / statistics, rf"(?:total_)?{kind}_file (\d+)")
                for kind in ("active", "inactive")
            )
            free = min(free, int(limit) - int(used) + sum(int(size or 0) for size in cached))
    return max(free, 0)


def usable_memory() -> int:
    """Bytes that one job can count on, whatever else is running just now."""
    total = psutil.virtual_memory().total
    usable = total - max(total // 5, min(total // 2, _SYSTEM_BYTES))
    limits = (_field(_CGROUP / limit_file, r"(\d+)") for limit_file, *_ in _CGROUP_FILES)
    return min([usable, *(int(limit) for limit in limits if limit)])


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def peak_memory() -> int:
    """The most bytes that this process has held in RAM."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's getrusage() also counts what the parent held when it started this process.
    if kibibytes := _field(Path("/proc/self/status"), r"VmHWM:\s*(\d+)"):
        return int(kibibytes) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,.0f} bytes"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def _field(path: Path, pattern: str) -> str | None:
    try:
        match = re.search(f"^{pattern}", path.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
