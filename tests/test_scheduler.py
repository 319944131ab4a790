"""Concurrent tasks on simulated GPUs, and the order in which a sweep's runs share their stages."""

import os
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch
from tqdm import tqdm

from vibus.errors import InputError
from vibus.runs import nodes, scheduler
from vibus.runs.grids import Grid
from vibus.runs.launch import WorkerError
from vibus.runs.nodes import Node, inspect_node
from vibus.runs.scheduler import gather_nodes, run_tasks
from vibus.runs.task_graph import plan_tasks
from vibus.runs.tasks import OutputParser, Task
from vibus.sparse.engines import Backend


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def create_shell_task(name, command, directory):
    return Task(name, partial(subprocess.check_call, command, shell=True, cwd=directory))


def build_barrier_command(count):
    """Return a command that fails unless `count` *.env files exist within a minute."""
    is_complete = f"[ $(ls *.env | wc -l) -ge {count} ]"
    return f"for i in $(seq 600); do {is_complete} && exit 0; sleep 0.1; done; exit 1"


@pytest.fixture
def occupied_uuids(monkeypatch):
    """Simulate 8 GPUs and 64 cores, and return the mutable set of occupied GPUs."""
    occupied = set()
    monkeypatch.setattr(
        nodes, "find_visible_gpus", lambda _: {f"{n}": f"GPU-{n}" for n in range(8)}
    )
    monkeypatch.setattr(nodes, "is_gpu_occupied", occupied.__contains__)
    monkeypatch.setattr(nodes, "cpu_count", lambda: 64)
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return occupied


@pytest.mark.parametrize(
    ("gpus", "expected_devices"), [(1, list("01234567")), (4, ["0,1,2,3", "4,5,6,7"])]
)
def test_tasks_overlap_on_their_own_gpus_and_cores(
    occupied_uuids, tmp_path, monkeypatch, gpus, expected_devices
):
    for name in ("RANK", "WORLD_SIZE", "MASTER_PORT", "PET_NNODES"):
        monkeypatch.setenv(name, "1")
    count = len(expected_devices)
    barrier = build_barrier_command(count)
    tasks = [create_shell_task(f"{n}", f"env > {n}.env; {barrier}", tmp_path) for n in range(count)]
    run_tasks(tasks, [inspect_node(Backend(), gpus, None)], tmp_path)
    for index, devices in enumerate(expected_devices):
        lines = set((tmp_path / f"{index}.env").read_text().splitlines())
        assert {f"CUDA_VISIBLE_DEVICES={devices}", f"VIBUS_CONCURRENT_RUNS={count}"} <= lines
        assert {"OMP_NUM_THREADS=8", "NUMBA_NUM_THREADS=8"} <= lines
        assert not {"RANK=1", "WORLD_SIZE=1", "MASTER_PORT=1", "PET_NNODES=1"} & lines


def test_tasks_wait_for_a_free_gpu_and_take_it_in_turn(
    occupied_uuids, tmp_path, monkeypatch, capsys
):
    release_time = time.monotonic() + 0.5
    monkeypatch.setattr(
        nodes, "is_gpu_occupied", lambda uuid: uuid != "GPU-5" or time.monotonic() < release_time
    )
    command = (
        "mkdir exclusive && sleep 0.3 && echo $CUDA_VISIBLE_DEVICES >> used && rmdir exclusive"
    )
    tasks = [create_shell_task(name, command, tmp_path) for name in "ab"]
    run_tasks(tasks, [inspect_node(Backend(), 1, None)], tmp_path)
    assert (tmp_path / "used").read_text().split() == ["5", "5"]
    assert capsys.readouterr().out.count("waiting: other jobs occupy the GPUs") == 1


@pytest.mark.parametrize(
    ("concurrent_runs", "occupied", "expected_devices"),
    [
        (2, "0", "12"),
        (16, "", "0123456701234567"),
        (16, "012345", "6767"),
        (1, "01234567", "0"),
        (None, "01234567", ""),
    ],
)
def test_concurrent_runs_sets_the_slot_count(
    occupied_uuids, concurrent_runs, occupied, expected_devices
):
    occupied_uuids.update(f"GPU-{index}" for index in occupied)
    slots = inspect_node(Backend(), 1, concurrent_runs).find_free_slots([])
    assert Counter(gpu for (gpu,) in slots) == Counter(expected_devices)


def test_a_node_without_a_gpu_takes_one_run_unless_told_otherwise():
    assert inspect_node(Backend("numba"), 2, None).find_free_slots([]) == [()]
    assert inspect_node(Backend("numba"), 2, 3).find_free_slots([()]) == [(), ()]


def test_only_the_first_rank_of_a_node_starts_runs(occupied_uuids, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    for local_rank, expected_count in {"0": 8, "1": 0}.items():
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        assert len(inspect_node(Backend(), 1, None).find_free_slots([])) == expected_count


def test_nodes_with_and_without_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(scheduler.team, "gathered", lambda node: [node, Node({"0": "GPU-0"})])
    with pytest.raises(InputError, match="only some nodes have a visible GPU"):
        gather_nodes(lambda: Node({}))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0", "1"]), ("5, 2", ["5", "2"]), ("GPU-a,GPU-b", ["GPU-a", "GPU-b"])],
)
def test_gpus_keep_the_identifiers_of_cuda_visible_devices(monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "uuid aa\nuuid bb\n")
    gpu_uuids = nodes.find_visible_gpus(SimpleNamespace(device=torch.device("cuda")))
    assert gpu_uuids == dict(zip(expected, ["GPU-aa", "GPU-bb"]))


@pytest.mark.parametrize(
    ("compute_pids", "graphics_pids", "used_gigabytes", "expected"),
    [
        ([], [], 0.01, False),
        ([7], [], 0.5, True),
        ([os.getpid()], [], 0.5, False),
        ([7], [7], 1.5, False),
        ([7], [7], 20, True),
        ([], [], 0.5, True),
    ],
    ids=["idle", "job", "own process", "desktop", "renderer", "hidden job"],
)
def test_occupancy(monkeypatch, compute_pids, graphics_pids, used_gigabytes, expected):
    nvml = MagicMock()
    nvml.nvmlDeviceGetComputeRunningProcesses.return_value = [
        MagicMock(pid=p) for p in compute_pids
    ]
    nvml.nvmlDeviceGetGraphicsRunningProcesses.return_value = [
        MagicMock(pid=p) for p in graphics_pids
    ]
    nvml.nvmlDeviceGetMemoryInfo.return_value = MagicMock(total=24e9, used=used_gigabytes * 1e9)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert nodes.is_gpu_occupied("GPU-0") is expected


def test_a_gpu_that_nvml_cannot_query_is_used_with_a_warning(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert not nodes.is_gpu_occupied("GPU-unknown")
    assert "assumed to be free" in capsys.readouterr().err


def test_a_killed_task_stops_the_others_and_their_descendants(tmp_path):
    tasks = [
        create_shell_task("slow", "echo $$ > pid.tmp; mv pid.tmp pid; exec sleep 600", tmp_path),
        create_shell_task(
            "killed", "until [ -e pid ]; do sleep 0.1; done; kill -9 $PPID", tmp_path
        ),
        create_shell_task("later", "touch later", tmp_path),
    ]
    with pytest.raises(WorkerError, match="killed: its process was killed by signal 9"):
        run_tasks(tasks, [Node({}, max_run_count=2)], tmp_path)
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: pid not in [p.pid for p in psutil.process_iter() if is_running(p)])
    assert not (tmp_path / "later").exists()


def test_concurrent_output_is_whole_lines_with_task_names(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scheduler, "PROGRESS_SECONDS", 0)
    bar = tqdm.format_meter(3, 10, 2.0, prefix="finetune", ascii=True, postfix="loss=0.5")
    command = f"printf 'low '; sleep 0.3; printf 'memory\\n\\r%s' '{bar}'; sleep 1"
    tasks = [create_shell_task(name, command, tmp_path) for name in "ab"]
    run_tasks(tasks, [Node({}, max_run_count=2)], tmp_path)
    expected = [f"{name}: {line}" for name in "ab" for line in (bar, "low memory")]
    assert sorted(capsys.readouterr().err.splitlines()) == expected


def test_a_progress_bar_without_a_total_is_not_a_message():
    assert OutputParser().parse_messages(f"\r{tqdm.format_meter(3, None, 2.0)}\r") == []


def list_pretraining_tasks(tmp_path, options, update=False, **shared):
    grid = Grid(tmp_path, tmp_path, shared, update)
    targets = [(each | {"strategy": "joint"}, "finetune") for each in options]
    names = [task.name for task in plan_tasks(grid, targets, is_concurrent=True)]
    suffix = ",strategy=joint,until=pretrain"
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def test_each_distinct_pretraining_has_one_task(tmp_path):
    variants = [{}, {"feature_size": 256}, {"pretrain_steps": 0}]
    options = [variant | {"seed": seed} for variant in variants for seed in range(3)]
    expected = ["seed=0", "feature_size=256,seed=0"]
    assert list_pretraining_tasks(tmp_path, options, recipe="paper") == expected

    (tmp_path / "runs/seed=0,strategy=joint/pretrain").mkdir(parents=True)
    assert list_pretraining_tasks(tmp_path, options, recipe="paper") == ["seed=1", expected[1]]
    assert list_pretraining_tasks(tmp_path, options, update=True, recipe="paper") == expected


def test_budgets_pretrain_in_turn_if_the_step_count_may_depend_on_them(tmp_path):
    options = [{"points": points, "seed": seed} for points in (20, 50) for seed in range(2)]
    assert list_pretraining_tasks(tmp_path, options) == ["points=20,seed=0", "points=50,seed=0"]
    assert list_pretraining_tasks(tmp_path, options, pretrain_steps=5) == ["points=20,seed=0"]
