"""Several workers, on gloo, do what one process does."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import team_checks
from conftest import EXPERIMENT, QUICK, ROOT, through_papermill

import vibus
from vibus.runs.launch import WorkerError, launch
from vibus.runs.settings import STAGES
from vibus.scenes.rooms import write_rooms

# With plain SGD and a few small steps, rounding errors stay small enough to compare whole runs.
STEADY = QUICK | {"optimizer": "sgd", "learning_rate": 0.003, "finetune_steps": 3}
STEADY |= {"batch_size": 3}  # which two workers split unevenly


@pytest.fixture(scope="module", autouse=True)
def cpu_workers_that_find_the_checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        launch(3, "team_checks:save_steps", folder=str(folder))
    return folder


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("case", team_checks.CASES, ids=str)
def test_a_step_has_the_gradients_of_a_single_process(steps, case):
    alone, (name, frozen, batch_size) = team_checks.one_step(*case), case
    # With live statistics, rounding flips a few of a U-Net's many ReLUs.
    tolerance = 1e-5 if frozen or name == "fused norm" else 2e-2
    workers = [np.load(steps / f"{team_checks.CASES.index(case)}-{rank}.npz") for rank in range(3)]
    if batch_size == 3:  # so one worker has 60 clicks, one has 3 and one has none
        assert sorted(worker["scenes"].tolist() for worker in workers) == [[0], [1], [2]]
    for worker in workers:
        assert relative_error(worker["gradients"], alone["gradients"]) < tolerance
        assert relative_error(worker["variances"], alone["variances"]) < 1e-4


@pytest.fixture(scope="module")
def odd_rooms(tmp_path_factory):
    """Three scenes in each split, which two workers cannot divide evenly."""
    return write_rooms(tmp_path_factory.mktemp("odd") / "rooms", train=3, val=3, spacing=0.2)


def assert_like_one_process(rooms, path, tmp_path, monkeypatch, **options):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "another cache"))
    runs = vibus.open_run(path), vibus.run(rooms, tmp_path / "alone", **STEADY, **options)
    together, alone = (run.metrics["stages"] for run in runs)
    assert list(together) == list(STAGES) and runs[0].settings.gpus == 2
    truth = np.concatenate([vibus.read(scan).labels for scan in (rooms / "val").iterdir()])
    for stage in ("finetune", "retrain"):
        assert np.sum(together[stage]["confusion"], 1).tolist() == np.bincount(truth)[1:].tolist()
    hidden = (np.sum(run["harvest"]["unfiltered"]["confusion"], 1) for run in (together, alone))
    assert np.array_equal(*hidden)
    for stage in ("pretrain", "finetune"):
        losses = (
            json.loads((run.path / stage / "stage.json").read_text())["losses"] for run in runs
        )
        np.testing.assert_allclose(*losses, rtol=2e-3)
    for scene in range(3):
        ours, theirs = (run.point_values(scene, "predicted", "spectrum") for run in runs)
        assert (ours["predicted"] == theirs["predicted"]).mean() > 0.97
        assert np.allclose(ours["spectrum"], theirs["spectrum"], atol=1e-3)
    labels = np.concatenate([runs[0].point_values(n, "labels")["labels"] for n in range(3)])
    assert together["harvest"]["kept"] == pytest.approx(100 * (labels >= 0).mean())


def test_two_workers_run_the_pipeline_through_papermill(odd_rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "cache"))
    where = {"data": str(odd_rooms), "out": str(tmp_path / "run")}
    printed = through_papermill(tmp_path, **where, **STEADY, gpus=2)
    assert printed.count("2 workers") == 1  # the lead's output reaches the notebook
    assert_like_one_process(odd_rooms, tmp_path / "run", tmp_path, monkeypatch)


def test_two_nodes_run_the_pipeline_through_papermill(odd_rooms, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    parameters = STEADY | {"data": str(odd_rooms), "out": str(tmp_path / "run"), "recipe": "paper"}
    nodes = []
    for node in range(2):
        torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank {node}"
        torchrun += f" --master-addr 127.0.0.1 --master-port {port} -m papermill"
        notebook = [EXPERIMENT, tmp_path / f"{node}.ipynb", "-y", json.dumps(parameters)]
        own = {"VIBUS_CACHE": str(tmp_path / f"cache{node}"), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *torchrun.split(), *notebook]
        nodes.append(subprocess.Popen(command, env=os.environ | own))
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_like_one_process(odd_rooms, tmp_path / "run", tmp_path, monkeypatch, recipe="paper")


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", r"(?s)worker 1: .*KeyError: 'the cause'"), ("killed", "ended by SIGKILL")],
)
def test_a_failed_workers_own_error_reaches_the_user(how, message, capsys):
    with pytest.raises(WorkerError, match=message):
        launch(2, "team_checks:fail", how=how)
    assert capsys.readouterr().out == "under way\n"


def test_workers_end_with_a_parent_that_was_killed(tmp_path):
    code = (
        "import sys, vibus.runs.launch as l; l.launch(2, 'team_checks:linger', folder=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as parent:
        while len(list(tmp_path.iterdir())) < 2 and parent.poll() is None:
            time.sleep(0.1)
        workers = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
        parent.kill()
    assert len(workers) == 2 and psutil.wait_procs(workers, timeout=60)[1] == []
