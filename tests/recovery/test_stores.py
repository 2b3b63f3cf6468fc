from pathlib import Path

import pytest
import torch

from lightning_llmft.recovery.stores import FolderStore, HostStore, available_host_memory
from tests.support import bits


@pytest.mark.parametrize("make", [lambda: HostStore(None), lambda: FolderStore(Path("store"))], ids=["host", "folder"])
@pytest.mark.parametrize(
    "tensor",
    [torch.arange(12.0).view(3, 4).T, torch.tensor(1.5).bfloat16(), torch.ones(0), torch.tensor([True, False])],
    ids=["transposed", "scalar", "empty", "bool"],
)
def test_a_store_keeps_a_copy(make, tensor):
    store, live = make(), tensor.clone()
    handle = store.put(live)
    live.zero_()
    assert bits(store.get(handle)) == bits(tensor)


def test_a_cut_or_missing_file_is_no_copy(tmp_path):
    store = FolderStore(tmp_path)
    handle = store.put(torch.ones(10))
    (path,) = tmp_path.glob("*/*.bin")
    path.write_bytes(path.read_bytes()[:-1])
    assert store.get(handle) is None
    path.unlink()
    assert store.get(handle) is None


def test_closing_removes_only_the_stores_own_files(tmp_path):
    (mine := tmp_path / "0.bin").write_text("the user's")
    store = FolderStore(tmp_path)
    store.put(torch.ones(10))
    store.close()
    assert list(tmp_path.iterdir()) == [mine]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/task",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/memory.current": "700",
            "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 100",
        },
        {
            "proc/self/cgroup": "5:cpu:/other\n4:memory:/job",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/job/memory.stat": "total_inactive_file 100",
        },
    ],
    ids=["v2", "v1"],
)
def test_free_memory_respects_cgroup_limits(files, tmp_path):
    assert available_host_memory(tmp_path) > 10**6
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_host_memory(tmp_path) == 400
