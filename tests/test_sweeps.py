import csv
import json
import os
import pickle
import re
import shutil
import socket
import statistics
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from conftest import QUICK, ROOT, through_papermill
from sklearn.metrics import jaccard_score
from test_runs import finished_at, learned
from test_scheduler import is_running, wait_until
from threadpoolctl import threadpool_limits

import vibus
from vibus.runs import grids, sweeps
from vibus.runs.published import TABLES
from vibus.runs.sweeps import sweep

SHORT = {k: v for k, v in QUICK.items() if k != "strategy"} | {"points": 20, "finetune_steps": 3}


def cells(out, number):
    with (out / f"table{number}.csv").open(encoding="utf-8") as file:
        return {row["row"]: row for row in csv.DictReader(file)}


def test_the_notebook_runs_its_grid_through_papermill(rooms, tmp_path):
    out = tmp_path / "sweep"
    where = {"data": str(rooms), "out": str(out), "tables": 4, "seeds": "0,1"}
    printed = through_papermill(tmp_path, ROOT / "nbs/sweep.ipynb", **where, **SHORT)
    runs = [vibus.open_run(path) for path in sorted((out / "runs").iterdir())]
    mious, cell = [run.metrics["miou"] for run in runs], cells(out, 4)["VIB"]
    assert [(run.settings.recipe, run.settings.seed) for run in runs] == [
        ("paper", 0),
        ("paper", 1),
    ]
    assert float(cell["mean"]) == pytest.approx(np.mean(mious)) and cell["published"] == "29.1"
    assert f"{np.mean(mious):.1f} ± {statistics.stdev(mious):.1f}" in printed
    assert len(list(out.glob("notebooks/*.ipynb"))) == 2


@pytest.fixture(scope="module", autouse=True)
def use_one_cpu_thread():
    """Rounding depends on the thread count, and these tests compare weights exactly."""
    thread_count = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield
    torch.set_num_threads(thread_count)


def run_tasks_in_process(tasks, nodes, log_directory):
    for task in tasks:
        pickle.loads(pickle.dumps(task.function))()


@pytest.fixture(scope="module")
def every_table(rooms, tmp_path_factory):
    """A serial sweep. To save starting a kernel for each, the runs are made in this process."""
    out = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grids.papermill, "execute_notebook", lambda *a, **_: vibus.run(**a[2]))
        patch.setattr(sweeps, "run_tasks", run_tasks_in_process)
        patch.setitem(TABLES, 10, TABLES[12])  # its own meshes are too large for a test
        sweep(rooms, out, list(TABLES), recipe="paper", scenes=50, scans=1, **SHORT)
    return out


def test_every_cell_of_every_table_is_filled(every_table):
    for number, table in TABLES.items():
        found = cells(every_table, number)
        assert all(cell["mean"] for cell in found.values()) and len(found) >= len(table.rows)
    assert cells(every_table, 14)["joint, wall"]["published"] == "76.0"
    assert cells(every_table, 1)["VIB"]["mean"] == cells(every_table, 7)["512"]["mean"]


def test_strategies_share_a_fine_tuning_and_end_as_runs_of_their_own(every_table, rooms, tmp_path):
    joint, spectrum = (
        every_table / f"runs/points=20,seed=0,strategy={s}" for s in ("joint", "spectrum")
    )
    assert finished_at(joint)["finetune"] == finished_at(spectrum)["finetune"]
    alone = vibus.run(rooms, tmp_path / "run", recipe="paper", strategy="spectrum", **SHORT)
    assert learned(vibus.open_run(spectrum)) == learned(alone)
    assert float(cells(every_table, 8)["spectrum"]["mean"]) == alone.metrics["miou"]


def test_dropped_points_count_as_misses_in_table_9(every_table, rooms):
    run = vibus.open_run(every_table / "runs/points=20,seed=0,strategy=joint")
    clicks, pairs = np.load(run.path / "clicks.npz"), []
    for scene, name in enumerate(run.manifest.scenes):
        labels = run.point_values(scene, "labels")["labels"]
        pair = (
            vibus.read(rooms / "train" / name).labels,
            np.where(labels < 0, 0, run.classes.to_ids(labels)),
        )
        pairs.append(np.delete(pair, clicks["point"][clicks["scene"] == scene], 1))
    truth, harvested = np.concatenate(pairs, 1)
    expected = 100 * jaccard_score(truth, harvested, labels=np.unique(truth), average="macro")
    assert float(cells(every_table, 9)["joint, all points"]["mean"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tables": 15}, "no Table 15"),
        ({"point": 20}, "unknown setting 'point'"),
        ({"seed": 1}, "the sweep's to choose"),
        ({"preset": "scannet"}, "points20: is missing"),
        ({"concurrent_runs": 0}, "concurrent_runs=0: must be a positive integer"),
    ],
)
def test_a_mistake_stops_a_sweep_before_its_first_run(rooms, tmp_path, options, cause):
    with pytest.raises(vibus.InputError, match=cause):
        sweep(rooms, tmp_path / "sweep", **{"tables": 1} | options)
    assert not (tmp_path / "sweep").exists()


def test_clustering_tasks_store_the_scores_of_a_serial_sweep(
    every_table, rooms, tmp_path, monkeypatch
):
    stored_paths = []

    def run_and_list_scores(*arguments):
        run_tasks_in_process(*arguments)
        stored_paths.extend(tmp_path.glob("clusters/*"))

    monkeypatch.setattr(sweeps, "run_tasks", run_and_list_scores)
    sweep(rooms, tmp_path, 12, recipe="paper", scans=1, concurrent_runs=2, **SHORT)
    assert len(stored_paths) == len(list(tmp_path.glob("clusters/*"))) == len(TABLES[12].rows)
    assert cells(tmp_path, 12) == cells(every_table, 12)


@pytest.fixture
def start_process(tmp_path):
    """Return a function that starts Python with a cache and a log file of its own."""
    processes = []

    def start(name, *arguments, **variables):
        variables["VIBUS_CACHE"] = str(tmp_path / f"{name}-cache")
        command = [sys.executable, *map(str, arguments)]
        with (tmp_path / f"{name}.log").open("w") as log:
            processes.append(
                psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
            )
        return processes[-1]

    yield start
    for process in processes:
        with suppress(psutil.Error):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_killed_sweep_resumes_on_two_nodes_and_equals_a_serial_sweep(
    every_table, rooms, tmp_path, start_process
):
    out = tmp_path / "sweep"
    parameters = json.dumps(
        SHORT | {"data": str(rooms), "out": str(out), "tables": "8,3", "seeds": 0}
    )
    papermill = ["-m", "papermill", ROOT / "nbs/sweep.ipynb", tmp_path / "{pm[run_uuid]}.ipynb"]
    papermill += ["-y", parameters, "--log-output"]
    joint = out / "runs/points=20,seed=0,strategy=joint"
    instance = out / "runs/points=20,seed=0,task=instance,strategy=joint"

    killed = start_process("killed", *papermill, "-p", "concurrent_runs", 2)
    wait_until(lambda: (joint / "finetune").exists() or killed.poll() is not None, timeout=300)
    descendants = killed.children(recursive=True)
    killed.kill()
    assert len(descendants) >= 3  # the sweep's kernel, a task and its kernel
    wait_until(lambda: not any(map(is_running, descendants)))
    times_before = finished_at(joint)
    assert not (out / "table8.csv").exists()
    shutil.rmtree(
        instance, ignore_errors=True
    )  # so a node with an empty cache needs a pre-training

    torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1"
    torchrun += f" --master-port {find_free_port()} --node-rank"
    nodes = [start_process(f"node{n}", *torchrun.split(), n, *papermill) for n in range(2)]
    exit_codes = [node.wait(600) for node in nodes]
    log = (tmp_path / "node0.log").read_text()
    assert exit_codes == [0, 0], log

    started = re.findall(r"started (\S+) on", log)
    assert len(started) == len(set(started)) >= 4
    assert all(any(tmp_path.glob(f"node{n}-cache/pretraining/*")) for n in range(2))
    assert finished_at(joint).items() >= times_before.items()
    runs = sorted(out.glob("runs/points*"))
    assert len(runs) == 4
    # stage.json holds a duration, so equal files mean that the stage was computed once.
    for stage, expected_count in {"pretrain": 1, "finetune": 2, "retrain": 4}.items():
        assert len({(run / stage / "stage.json").read_text() for run in runs}) == expected_count
    for run in runs:
        serial_run = vibus.open_run(every_table / "runs" / run.name)
        assert learned(vibus.open_run(run)) == learned(serial_run)
    for name in ("table8.csv", "table8.txt", "table3.csv", "table3.txt"):
        assert (out / name).read_bytes() == (every_table / name).read_bytes()


def test_every_rank_raises_the_error_of_a_failed_run(rooms, tmp_path, start_process):
    """Two ranks on one node. Without torchrun, neither is stopped by the other's exit."""
    program = "import sys; from vibus.runs.sweeps import sweep"
    program += "; sweep(*sys.argv[1:], tables=4, points=20, channels='humidity')"
    variables = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "test"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    arguments = ["-c", program, rooms, tmp_path / "sweep"]
    ranks = [start_process(n, *arguments, RANK=n, LOCAL_RANK=n, **variables) for n in "01"]
    assert [rank.wait(300) for rank in ranks] == [1, 1]
    for n in "01":
        last_line = (tmp_path / f"{n}.log").read_text().splitlines()[-1]
        assert re.search(r"InputError: points=20,seed=0,.*humidity", last_line)
    assert not any(tmp_path.glob("sweep/table*"))
