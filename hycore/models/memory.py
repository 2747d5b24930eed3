"""How much memory a device has free."""

from collections.abc import Iterator
from pathlib import Path

import torch

from hycore.parallel import Ranks

ROOT = Path("/")
# By controller, which is unnamed in version 2: the files of the limit and the usage, and the prefix of the
# statistics that include child groups.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes(device: torch.device, ranks: Ranks) -> int:
    """One rank's share."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] // ranks.on_device + idle
    available = 1024 * _counters(ROOT / "proc/meminfo")["MemAvailable:"]
    return min([available, *_room_in_cgroups()]) // ranks.on_device


def _room_in_cgroups() -> Iterator[int]:
    """Under each limit that a container or a batch system has set. Cached files would make way."""
    listing = ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, own = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = CGROUP_FILES[controller]
        # A container may see only its own group, at the top.
        for group in Path(own), *Path(own).parents:
            folder = ROOT / "sys/fs/cgroup" / controller / group.relative_to("/")
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text()) != "max\n":
                stats = _counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                cached = sum(stats.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield max(0, int(limit) - int((folder / usage_file).read_text()) + cached)


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
