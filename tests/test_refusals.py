"""Bad input ends with one message, before training, and costs the user nothing."""

import json
import shutil

import numpy as np
import pytest
from conftest import QUICK

import vibus
from vibus.cli import main


def bare(path, labels=None, color=True):
    path.unlink(missing_ok=True)
    vibus.write(vibus.Scene(np.eye(3), np.eye(3) if color else None, labels=labels), path)


def strip_labels(data, labels=None):
    for path in data.glob("train/*"):
        bare(path, labels)


BAD_DATA = {
    "room02.ply: cannot be read as PLY": lambda data: (data / "val/room02.ply").write_text("?"),
    "room02.ply: has no color": lambda data: bare(data / "val/room02.ply", color=False),
    "no training scan has a label": strip_labels,
    "labels of two classes": lambda data: strip_labels(data, np.ones(3, int)),
    "loose.ply: lies beside train/": lambda data: bare(data / "loose.ply"),
    "none in train/": lambda data: shutil.rmtree(data / "train"),
    "a folder named val": lambda data: (data / "val").rename(data / "valid"),
    "no such file or folder": shutil.rmtree,
}
BAD_FLAGS = {
    "points='0'": ["--points", "0"],
    "voxel_size='nan'": ["--voxel-size", "nan"],
    "strategy='best'": ["--strategy", "best"],
    "has no field 'curvature'": ["--channels", "curvature"],
    "has no label field 'specie'": ["--label-field", "specie"],
    "nowhere: is not a vibus run": ["--init", "nowhere"],
    "nowhere.json: cannot be read": ["--settings", "nowhere.json"],
    "voxels high": ["--voxel-size", "1e-7"],
}


def refused(capsys, arguments, cause):
    assert main(list(map(str, arguments))) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("cause", BAD_DATA)
def test_bad_data(rooms, tmp_path, capsys, cause):
    BAD_DATA[cause](shutil.copytree(rooms, tmp_path / "data"))
    refused(capsys, ["run", tmp_path / "data", "--out", tmp_path / "run"], cause)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("cause", BAD_FLAGS)
def test_bad_settings(rooms, tmp_path, capsys, cause):
    refused(capsys, ["run", rooms, "--out", tmp_path / "run", *BAD_FLAGS[cause]], cause)
    assert not (tmp_path / "run").exists()


def test_a_run_goes_neither_into_the_data_nor_over_other_files(rooms, tmp_path, capsys):
    refused(capsys, ["run", rooms, "--out", rooms / "run"], "is inside the data folder")
    (tmp_path / "notes.txt").write_text("mine")
    refused(capsys, ["run", rooms, "--out", tmp_path], "is not a vibus run")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_predict_overwrites_nothing(rooms, trained, tmp_path, capsys):
    scan = rooms / "val/room02.ply"
    before, twin = scan.read_bytes(), shutil.copy(scan, tmp_path)
    refused(capsys, ["predict", trained.path, scan, "--out", scan.parent], "already exists")
    refused(
        capsys, ["predict", trained.path, scan, twin, "--out", tmp_path / "out"], "the same name"
    )
    assert scan.read_bytes() == before and not (tmp_path / "out").exists()


def test_an_id_that_the_format_cannot_hold(rooms, tmp_path, capsys):
    bare(tmp_path / "data/a.ply", np.array([1, 300, 300]))
    bare(tmp_path / "b.las")
    run = vibus.run(tmp_path / "data", tmp_path / "run", **QUICK, until="finetune")
    refused(
        capsys, ["predict", run.path, tmp_path / "b.las", "--out", tmp_path / "out"], "0 to 255"
    )


def test_damaged_and_newer_runs(rooms, trained, tmp_path, capsys):
    run = shutil.copytree(trained.path, tmp_path / "run")
    (run / "retrain/weights.safetensors").write_bytes(b"cut")
    refused(capsys, ["evaluate", run, rooms], "weights.safetensors: cannot be read")
    (run / "run.json").write_text(json.dumps({"format": 2}))
    refused(capsys, ["evaluate", run, rooms], "has format 2")


def test_update_false_as_text_discards_nothing(rooms, trained, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    with pytest.raises(vibus.InputError, match="Use --update"):
        vibus.run(rooms, run, **QUICK, seed=1, update="false")
    assert (run / "retrain").exists()


def test_an_update_that_cannot_start_discards_nothing(rooms, trained, tmp_path):
    source = shutil.copytree(trained.path, tmp_path / "source")
    options = {"points": 30, "finetune_steps": 2, "until": "finetune", "update": True}
    vibus.run(rooms, tmp_path / "run", **options, init=source)
    with pytest.raises(vibus.InputError, match="has network micro"):
        vibus.run(rooms, tmp_path / "run", **options, init=source, network="small")
    shutil.rmtree(source)
    with pytest.raises(vibus.InputError, match="is not a vibus run"):
        vibus.run(rooms, tmp_path / "run", **options, init=source, pretrain_seed=1)
    resumed = vibus.run(rooms, tmp_path / "run", **options | {"update": False}, init=f"{source}/")
    assert resumed.settings.pretrain_seed == 0


def test_a_failed_prediction_leaves_no_files(rooms, trained, tmp_path, capsys):
    bare(tmp_path / "grey.ply", color=False)
    scans = [rooms / "val", tmp_path / "grey.ply"]
    refused(capsys, ["predict", trained.path, *scans, "--out", tmp_path / "out"], "has no color")
    assert not list((tmp_path / "out").iterdir())
