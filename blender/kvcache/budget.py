"""How large the pool is."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from blender.errors import ModelError
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.specs import BLOCK_TOKENS

_USUAL_BYTES = 2 << 30
_MOST_WINDOWS = 64
_SHARE_OF_FREE = 0.8  # the rest is for activations


def make_pool(config: KVCacheConfig, size: int | None, max_model_len: int, set_apart: int = 0) -> Pool:
    """Without a size it takes a share of the free memory, less what is `set_apart` for the tier of segments there.

    On a CPU it takes no more than is usual, or than one sequence of `max_model_len` tokens needs. It always has
    room for a block of tokens.
    """
    model = config.model
    least = config.blocks_to_hold(BLOCK_TOKENS) * config.block_bytes
    window = config.blocks_to_hold(max_model_len) * config.block_bytes
    free = _free_bytes(model.kernels.device)
    if size is None:
        wanted = _MOST_WINDOWS * window
        if model.kernels.device.type != "cuda":
            wanted = min(wanted, max(_USUAL_BYTES, window))
        usable = max(free - set_apart, free // 2)
        # A prompt's segments are in memory beside its blocks, and may be as large.
        size = min(wanted, max(int(_SHARE_OF_FREE * usable) - window, usable * 2 // 5))
    elif size > free:
        raise ModelError(f"--kv-pool-size is more than the {free:,} bytes that are free.")
    return Pool(config, max(size, least) // config.block_bytes)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with suppress(OSError):
        free = _figure(Path("/proc/meminfo"), "MemAvailable:") * 1024 or free
    with suppress(OSError):
        free = min([free, *room_in_cgroups(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))])
    return free


def room_in_cgroups(membership: str, root: Path) -> Iterator[int]:
    """The bytes left under each limit of a process's control groups and their parents, in version 2 or 1."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        if controllers:  # version 1
            limit, used = "memory.limit_in_bytes", "total_rss"
        else:
            limit, used = "memory.max", "anon"
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            folder = root / controllers / group
            with suppress(OSError, ValueError):  # a container sees only some of them, and "max" is no limit
                yield int((folder / limit).read_text()) - _figure(folder / "memory.stat", used)


def _figure(path: Path, name: str) -> int:
    """The number on the line that starts with this name, or 0."""
    found = re.search(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
