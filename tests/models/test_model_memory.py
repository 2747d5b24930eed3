"""The host's free memory, on made-up copies of the files that Linux gives it in."""

import pytest
import torch
from oracles import small_config

import hycore
from hycore.models import memory
from hycore.parallel import Ranks

MB = 2**20


def version_2(folder, limit, used=0, cached=0):
    return {
        f"{folder}/memory.max": "max" if limit is None else limit * MB,
        f"{folder}/memory.current": used * MB,
        f"{folder}/memory.stat": f"inactive_file {cached * MB // 2}\nactive_file {cached * MB // 2}",
    }


def version_1(folder, limit, used=0, cached=0):
    return {
        f"memory/{folder}/memory.limit_in_bytes": 2**63 - 4096 if limit is None else limit * MB,
        f"memory/{folder}/memory.usage_in_bytes": used * MB,
        f"memory/{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {cached * MB}",
    }


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(listing, groups):
        files = {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
        files["proc/meminfo"] = "MemTotal: 9000000 kB\nMemAvailable: 1024000 kB\nHugePages_Total: 0"
        for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "ROOT", tmp_path)

    return make


MACHINES = {
    "no cgroups": (None, {}, 1000),
    "no limit": ("0::/a", version_2("a", None), 1000),
    "a limit above the machine": ("0::/", version_2(".", 5000), 1000),
    "a container": ("0::/", version_2(".", 500, used=400, cached=100), 200),
    "over the limit": ("0::/", version_2(".", 500, used=501), 0),
    "a job's step": ("0::/job/step:1", version_2("job", 300, used=250) | version_2("job/step:1", 200), 50),
    "version 1, no limit": ("4:memory:/a\n0::/", version_1("a", None) | version_1(".", None), 1000),
    "version 1, a container": ("5:cpu,cpuacct:/\n4:memory:/docker/1f", version_1(".", 500, 400, 100), 200),
}


@pytest.mark.parametrize(("listing", "groups", "expected"), MACHINES.values(), ids=MACHINES)
def test_free_memory_is_the_least_that_any_limit_leaves(machine, listing, groups, expected):
    machine(listing, groups)
    assert memory.free_bytes(torch.device("cpu"), Ranks(on_device=2)) == expected * MB // 2


def test_a_container_limits_the_weights_and_the_cache(machine):
    model = hycore.from_config(small_config(), "cpu", torch.float32)
    machine("0::/", version_2(".", 1))
    with pytest.raises(ValueError, match="the weights take"):
        hycore.from_config(small_config(), "cpu")
    with pytest.raises(ValueError, match="but a cache of 238 tokens"):  # 70% of 1 MB, at 3,072 bytes each
        hycore.generate(model, [[1] * 300])
