"""budget="auto"."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from training_kit import EXACT, Block, Stack, rows, train

import ac_compile
from ac_compile.training import free_memory

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="free host memory is read from /proc")
MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    1000 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/task/memory.max": "max\n",
    "sys/fs/cgroup/job/task/memory.current": "100\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "3000\n",
    "sys/fs/cgroup/job/memory.stat": "active_file 7\ninactive_file 500\n",
}
THROTTLED = VERSION_2 | {"sys/fs/cgroup/job/task/memory.high": "900\n"}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "7000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
}
ULIMIT = {
    "proc/self/limits": "Max data size  unlimited  unlimited\nMax address space  8192  9000\n",
    "proc/self/status": "VmSize:\t  2 kB\nVmData:\t 1 kB\n",
}


@pytest.fixture
def free(monkeypatch, tmp_path):
    """Stands in for the device: set `free.bytes`."""

    def read(_):
        return read.bytes

    monkeypatch.setattr(free_memory, "free_bytes", read)
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    return read


@linux_only
@pytest.mark.parametrize(
    ("files", "expected"),
    [({}, 1_024_000), (VERSION_2, 2500), (THROTTLED, 800), (VERSION_1_IN_A_CONTAINER, 6000), (ULIMIT, 6144)],
)
def test_the_tightest_limit_on_the_host_counts(tmp_path, monkeypatch, files, expected):
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(free_memory, "ROOT", tmp_path)
    monkeypatch.setattr(free_memory, "_free_in_heap", lambda: 0)
    assert free_memory.free_bytes(CPU) == expected


def test_room_is_left_for_gradients_and_optimizer_state(free):
    free.bytes = 100_000
    trained, frozen = nn.Parameter(torch.zeros(2500)), nn.Parameter(torch.zeros(999), requires_grad=False)
    assert free_memory.allowance(CPU, [trained, frozen], False) == free_memory.Allowance(90_000, 63_000)
    assert free_memory.allowance(CPU, [trained, frozen], True).safe == 81_000
    trained.grad = torch.zeros(2500)
    assert free_memory.allowance(CPU, [trained, frozen], True).safe == 90_000


@pytest.mark.assumption
@pytest.mark.parametrize("fused", [False, True])
def test_no_room_is_left_for_what_exists_or_will_never_come(free, fused):
    free.bytes, layer = 100_000, nn.Linear(50, 50, bias=False)
    hooks = len(_global_optimizer_post_hooks)
    forecaster, optimizer = free_memory.Forecaster(), torch.optim.AdamW(layer.parameters(), fused=fused)

    def safe():
        return forecaster.allowance(CPU, [layer.weight]).safe

    assert safe() == 72_000  # Less Adam's two moments.
    layer.weight.grad = torch.ones(50, 50)
    other = nn.Parameter(torch.zeros(1))
    torch.optim.SGD([other]).step()
    layer.zero_grad()
    assert safe() == 72_000
    layer.weight.grad = torch.ones(50, 50)
    optimizer.step()
    layer.zero_grad()
    assert safe() == 90_000
    assert len(_global_optimizer_post_hooks) <= hooks
    layer.weight.grad = torch.ones(50, 50)
    assert safe() == 90_000
    layer.zero_grad()
    assert safe() == 81_000  # It has been seen to accumulate.


def test_the_margin_is_wider_where_glibc_fragments(free, monkeypatch):
    free.bytes = 100_000
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_")
    assert free_memory.allowance(CPU, [], True).safe == 50_000
    assert free_memory.allowance(torch.device("cuda"), [], True).safe == 90_000


def test_plans_follow_the_free_memory(free, device):
    model, batch = ac_compile.compile(Stack().to(device), "auto", blocks=Block, **EXACT), (rows(device),)
    peaks = []
    for free.bytes in (4_000_000, 4_000_000, 2_500_000, 2_510_000, 10**8):
        peaks += train(model, [batch])[0]
        assert peaks[-1] <= 0.9 * free.bytes
    assert peaks[0] < peaks[2] == peaks[3] < peaks[1] < peaks[4]
    free.bytes = 100_000
    with pytest.raises(ac_compile.BudgetError):
        model(*batch)


def test_a_little_more_or_less_free_memory_asks_for_the_same_plan(free):
    """So a second process finds it in the cache."""
    budgets = []
    for free.bytes in (4_000_000, 4_250_000, 3_900_000, 3_700_000, 5_000_000):
        with ac_compile.record_plans() as plans:
            train(ac_compile.compile(Stack(depth=1), "auto", **EXACT), [(rows(),)] * 2)
        budgets.append(plans[-1].budget)
        assert 0.8 * free.bytes < budgets[-1] <= 0.9 * free.bytes
    assert budgets[3] < budgets[0] == budgets[1] == budgets[2] < budgets[4]


def test_auto_needs_no_cache(free, tmp_path):
    free.bytes = 100_000
    (tmp_path / "ac_compile").write_text("in the folder's way")
    assert 85_000 < free_memory.allowance(CPU, [], True).budget() <= 90_000


def test_a_bare_backend_takes_auto(free):
    free.bytes = 1_500_000
    model = torch.compile(Stack(depth=2), backend=ac_compile.backend("auto", **EXACT))
    with ac_compile.record_plans() as plans:
        peaks, _ = train(model, [(rows(),)])
    assert peaks[0] <= plans[0].budget < 0.9 * free.bytes
    assert plans[0].recomputed


@linux_only
def test_the_real_device_has_free_memory(device):
    with ac_compile.record_plans() as plans:
        ac_compile.compile(nn.Linear(16, 4).to(device), "auto", **EXACT)(rows(device))
    assert plans[0].budget > 2**20


@linux_only
@pytest.mark.slow
def test_auto_finishes_under_a_cap_that_kills_stock_compile():
    command = [sys.executable, Path(__file__).with_name("capped_job.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["torch.compile: ran out of memory", "auto: finished"], done.stderr


@pytest.mark.parametrize(
    ("stats", "is_integrated", "fraction", "expected"),
    [
        ({"reserved": 500, "active": 300, "inactive_split": 150}, False, 1.0, 1050),
        ({"reserved": 500, "active": 300, "inactive_split": 150}, False, 0.25, 550),
        (
            {"reserved": 500, "active": 300},
            False,
            4e9,
            1200,
        ),  # With no limit, cudaMallocAsync's is 2**64 bytes.
        ({"reserved": 500, "active": 300}, True, 1.0, 3200),
    ],
    ids=["fragments", "a share of the card", "cudaMallocAsync", "the host's memory"],
)
def test_only_what_cudas_allocator_can_hand_out_is_free(
    monkeypatch, stats, is_integrated, fraction, expected
):
    answers = {
        "mem_get_info": (1000, 4000),
        "memory_stats": {f"{name}_bytes.all.current": nbytes for name, nbytes in stats.items()},
        "get_per_process_memory_fraction": fraction,
        "get_device_properties": SimpleNamespace(is_integrated=is_integrated),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    monkeypatch.setattr(free_memory, "_rooms_on_host", lambda: iter([3000]))
    assert free_memory.free_bytes(torch.device("cuda")) == expected


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_after_running_out_of_memory_it_plans_lower(free, where):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    free.bytes, model, batches = 6_000_000, Stack(depth=8), [(rows(),)]
    ac_compile.compile(model, "auto", compiler="eager")
    before = train(model, batches * 2)[0][-1]
    layer = model.blocks[-1].up
    hook = layer.register_forward_hook(fail) if where == "forward" else layer.weight.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        train(model, batches)
    hook.remove()
    assert 0.5 * before < max(train(model, batches * 2)[0]) < 0.85 * before


def test_accelerate_finds_a_batch_size_that_the_budget_admits():
    memory = pytest.importorskip("accelerate.utils.memory")
    model = ac_compile.compile(Stack(), "1MiB", compiler="eager")

    @memory.find_executable_batch_size(starting_batch_size=1024)
    def fitting(count):
        return count, train(model, [(rows(count=count),)])[0][0]

    count, peak = fitting()
    assert 400 < count < 1024 and peak <= 1.07 * 2**20
