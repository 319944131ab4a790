"""Whatever stops a run, the same command finishes it, and nothing that was finished is lost."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys

import numpy as np
import pytest
from conftest import QUICK
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_runs import finished_at, learned

import vibus
from vibus.cli import main
from vibus.runs.folder import locked
from vibus.runs.settings import STAGES

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["vibus.runs.pipeline", "torch._dynamo"])
OFTEN = QUICK | {"checkpoint_seconds": 0, "pretrain_steps": 4, "finetune_steps": 5}


def _run_and_die(stage, cache, data, out, options):
    """Be killed with the stage's second checkpoint or scene written, but not yet in its place."""
    saved = []

    def watch(event, arguments):
        if event == "os.rename" and f".working-{stage}" in (target := str(arguments[1])):
            saved.extend([target] * target.endswith((".npz", ".safetensors")))
            if len(saved) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

    os.environ["VIBUS_CACHE"] = cache
    sys.addaudithook(watch)
    vibus.run(data, out, **options)


def kill_in(stage, data, out, options):
    arguments = stage, os.environ["VIBUS_CACHE"], data, out, options
    (process := FORKS.Process(target=_run_and_die, args=arguments)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (out / stage).exists()


@pytest.mark.parametrize("own", [{}, {"recipe": "paper", "optimizer": "sgd"}], ids=str)
def test_a_run_killed_in_every_stage_ends_the_same(rooms, tmp_path, monkeypatch, capfd, own):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "one cache"))
    straight, out = vibus.run(rooms, tmp_path / "straight", **OFTEN | own), tmp_path / "killed"
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "another"))
    for stage in STAGES:
        kill_in(stage, rooms, out, OFTEN | own)
        if stage == "uncertainty":
            first_scene = (out / ".working-uncertainty/00000.npz").stat().st_mtime_ns
    resumed, scene = vibus.run(rooms, out, **OFTEN | own), vibus.read(rooms / "val/room02.ply")
    assert "retrain: going on from step 1\n" in capfd.readouterr().out
    assert (out / "uncertainty/00000.npz").stat().st_mtime_ns == first_scene
    assert learned(resumed) == learned(straight)
    assert (resumed.predict(scene) == straight.predict(scene)).all()
    files = [{p.relative_to(r.path) for p in r.path.glob("*/*")} for r in (straight, resumed)]
    assert files[0] == files[1]


def test_curves_hold_every_step(trained):
    for stage in ("finetune", "retrain"):
        curve = EventAccumulator(str(trained.path / "curves" / stage)).Reload().Scalars("loss")
        losses = json.loads((trained.path / stage / "stage.json").read_text())["losses"]
        assert np.allclose([point.value for point in curve], losses) and len(losses) == 12


@pytest.fixture(scope="module")
def killed_in_retraining(rooms, tmp_path_factory):
    kill_in("retrain", rooms, out := tmp_path_factory.mktemp("killed") / "run", OFTEN)
    return out


@pytest.fixture
def out(killed_in_retraining, tmp_path):
    return shutil.copytree(killed_in_retraining, tmp_path / "run")


def command(rooms, out):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OFTEN.items()]
    return main(["run", str(rooms), "--out", str(out), *flags])


def test_a_truncated_checkpoint_costs_only_its_stage(rooms, out, capsys):
    before, checkpoint = finished_at(out), out / ".working-retrain/checkpoint.safetensors"
    os.truncate(checkpoint, 10_000)
    assert command(rooms, out) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{checkpoint}: cannot be read as a checkpoint" in message and "Delete it" in message
    checkpoint.unlink()
    assert command(rooms, out) == 0 and finished_at(out).items() > before.items()


def test_a_full_disk_loses_nothing(rooms, out, capsys):
    """A limit on file size makes writes fail part of the way through, as a full disk does."""
    before, limits = finished_at(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        assert command(rooms, out) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (message,) = capsys.readouterr().err.splitlines()
    assert "checkpoint.safetensors: cannot be written: File too large" in message
    assert command(rooms, out) == 0 and finished_at(out).items() > before.items()
    assert "going on from step 1\n" in capsys.readouterr().out


def test_a_checkpoint_never_goes_on_under_other_settings(rooms, out, capsys):
    shutil.rmtree(out / "harvest")
    with pytest.raises(vibus.InputError, match="affect retrain. Use --update"):
        vibus.run(rooms, out, **OFTEN | {"strategy": "none"})
    vibus.run(rooms, out, **OFTEN | {"strategy": "none"}, update=True)
    assert "going on" not in capsys.readouterr().out


def test_two_processes_cannot_share_a_run(rooms, out):
    with locked(vibus.open_run(out).folder):
        arguments = "no stage", os.environ["VIBUS_CACHE"], rooms, out, OFTEN
        (second := FORKS.Process(target=_run_and_die, args=arguments)).start()
        second.join()
    assert second.exitcode == 1 and not (out / "retrain").exists()


def test_pretraining_is_shared_across_budgets_and_seeds(rooms, tmp_path, monkeypatch, capsys):
    def pretrained(name, **options):
        run = vibus.run(rooms, tmp_path / name, **QUICK | options, until="pretrain")
        weights = (run.path / "pretrain/weights.safetensors").read_bytes()
        return "shared with an earlier run" in capsys.readouterr().out, weights

    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "cache"))
    is_shared, first = pretrained("first")
    assert not is_shared and pretrained("second", points=9, seed=4) == (True, first)
    for number, change in enumerate([{"pretrain_seed": 1}, {"voxel_size": 0.4}]):
        is_shared, other = pretrained(f"other{number}", **change)
        assert not is_shared and other != first
    for weights in tmp_path.glob("cache/pretraining/*/weights.safetensors"):
        os.truncate(weights, 100)
    assert pretrained("after damage", seed=5) == (False, first)


def test_a_data_set_that_overflows_memory_trains_the_same(rooms, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("vibus.scenes.shelves.local_workers", lambda: 10**9)  # leaves each 2 bytes
    assert learned(vibus.run(rooms, tmp_path / "run", **QUICK)) == learned(trained)
    assert [len(list(tmp_path.glob(f"cache/{kind}/*"))) for kind in ("clouds", "cells")] == [2, 2]
