"""Benchmarks as downloaded, on miniatures that have their known faults."""

import os
import shutil
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from conftest import QUICK, through_papermill
from hypothesis import given
from hypothesis import strategies as st
from plyfile import PlyData

import vibus
from vibus.scenes.datasets import find_dataset
from vibus.scenes.layouts import miniatures, semantic3d, text
from vibus.scenes.rooms import generate_room

SMALL = QUICK | {"points": 20, "network": "micro", "finetune_steps": 3, "recipe": "paper"}
NYU40 = np.array([0, 2, 1, 7, 5, 6, 3, 11])  # of the generated rooms' classes
SCORED = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 24, 28, 33, 34, 36, 39]


def room(seed):
    return generate_room(seed, 0.18)


def make(layout, folder):
    return getattr(miniatures, f"write_{layout}")(folder / layout)


def contents(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def experiment(data, tmp_path, **parameters):
    """The run, its true points by class, and what it printed. The data stays as it was."""
    before = contents(data)
    printed = through_papermill(
        tmp_path, data=str(data), out=str(tmp_path / "run"), **SMALL, **parameters
    )
    run = vibus.open_run(tmp_path / "run")
    assert contents(data) == before and 0 <= run.metrics["miou"] <= 100
    return run, np.sum(run.metrics["stages"]["retrain"]["confusion"], 1).tolist(), printed


def as_old_numpy_saved_it(path):
    """In PyTorch's format from before 1.6, under NumPy's names from before 2."""
    torch.save(torch.load(path, weights_only=False), path, _use_new_zipfile_serialization=False)
    assert b"numpy._core" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))


@pytest.mark.parametrize("layout", ["scannet", "pointcept"])
def test_scannet_to_scores_and_a_submission(layout, tmp_path):
    data, submission = make(layout, tmp_path), tmp_path / "submission.zip"
    as_old_numpy_saved_it(data / "tasks/points/points20")
    run, true, _ = experiment(data, tmp_path, preset="scannet", submission=str(submission))
    assert true == [(NYU40[room(2).labels[10:]] == id_).sum() for id_ in SCORED]
    assert (run.settings.voxel_size, run.metrics["protocol"]["pick"]) == (0.02, "official")
    clicks = np.load(run.path / "clicks.npz")
    official = np.linspace(0, len(room(0)) - 1, 20, dtype=int)[1:]  # the first is on a stray id
    assert clicks["point"][clicks["scene"] == 0].tolist() == official.tolist()
    seen = run.classes.to_ids(clicks["label"][clicks["scene"] == 1])
    assert (seen == NYU40[room(1).labels[clicks["point"][clicks["scene"] == 1]]]).all()
    with ZipFile(submission) as archive:
        assert archive.namelist() == ["scene0003_00.txt"]
        submitted = np.loadtxt(archive.open("scene0003_00.txt"), int)
    test_room = vibus.Scene(room(3).xyz.astype(np.float32), room(3).color)
    assert (submitted == run.predict(test_room)).all() and set(submitted) <= set(SCORED)


def test_s3dis_to_scores(tmp_path):
    run, true, printed = experiment(make("s3dis", tmp_path), tmp_path, preset="s3dis")
    floor, wall, table, chair, stairs, bookcase, board = np.bincount(room(2).labels)[1:]
    assert true == [0, floor - 1, wall, 0, 0, 0, 0, table, chair, 0, bookcase, board, stairs]
    assert run.manifest.scenes == ["Area_1/office_1", "Area_3/office_1"]
    assert printed.count("floor_1.txt, line 2: dropped") == 3


def test_semantic3d_to_scores_and_a_submission(tmp_path):
    data, submission = make("semantic3d", tmp_path), tmp_path / "submission.zip"
    run, true, _ = experiment(data, tmp_path, preset="semantic3d", submission=str(submission))
    labels = np.loadtxt(data / "sg27_station4_intensity_rgb.labels", int)
    assert true == np.bincount(labels, minlength=9)[1:].tolist()
    assert run.manifest.scenes == ["bildstein1", "neugasse1"]
    assert vibus.evaluate(run, data)["miou"] == run.metrics["miou"]
    with ZipFile(submission) as archive:
        submitted = np.loadtxt(archive.open("marketsquarefeldkirch4.labels"), int)
    rows = np.loadtxt(next(data.glob("market*")))
    whole = run.predict(vibus.Scene(rows[:, :3], rows[:, 4:]))
    assert len(submitted) == len(rows) and (submitted == whole).mean() > 0.9


def test_pointcepts_s3dis_has_labels_in_a_column(tmp_path):
    for area in (1, 5):
        (folder := tmp_path / f"Area_{area}/hall_1").mkdir(parents=True)
        np.save(folder / "coord.npy", np.eye(3) * area)
        np.save(folder / "segment.npy", np.array([[0], [-1], [12]], np.int16))
    info = vibus.info(tmp_path)
    assert (info["train_scans"], info["val_scans"], info["faces"]) == (1, 1, 0)
    counts = {row["name"]: row["points"] for row in info["classes"] if row["points"]}
    assert counts == {"ceiling": 2, "clutter": 2}


def test_limited_reconstructions(tmp_path):
    data = make("scannet", tmp_path)
    (data / "tasks/scenes/5.txt").write_text("\ufeffscene0001_00\r\n\r\n")
    options = SMALL | {"points": None, "until": "finetune"}
    run = vibus.run(data, tmp_path / "run", **options, preset="scannet", scenes=5)
    assert np.load(run.path / "clicks.npz")["scene"].tolist() == [1] * len(room(1))
    assert len(run.manifest.scenes) == 2  # pre-training had both
    (path, *_) = vibus.predict(run, data, tmp_path / "out")
    original = PlyData.read(path)["vertex"]["original_label"]
    assert path.name == "scene0000_00.ply" and (original[10:] == NYU40[room(0).labels[10:]]).all()


def test_a_scan_is_converted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path / "cache"))
    data = make("s3dis", tmp_path)
    points, converted = vibus.info(data)["points"], contents(tmp_path / "cache")
    assert vibus.info(data)["points"] == points and contents(tmp_path / "cache") == converted
    (data / "Area_3/office_1/Annotations/door_1.txt").write_text("1 2 3 4 5 6 \n")
    assert vibus.info(data)["points"] == points + 1
    indexes = {p: t for p, t in contents(tmp_path / "cache").items() if p.name == "index.json"}
    assert len(indexes) == 3 and len(indexes.items() & converted.items()) == 2
    for path in tmp_path.glob("cache/scans/*/*/xyz.bin"):
        os.truncate(path, 5)
    assert vibus.info(data)["points"] == points + 1


def append(path, more):
    path.write_text(path.read_text() + more)


def only(data, pattern):
    return min(data.glob(pattern))


FAULTS = {
    ("scannet", "points20: is missing"): lambda data: shutil.rmtree(data / "tasks"),
    ("scannet", "points20: has no clicks for scene0000_00"): lambda data: torch.save(
        {}, data / "tasks/points/points20"
    ),
    ("scannet", "clicks of scene0000_00 are not among"): lambda data: torch.save(
        {"scene0000_00": np.array([10**6])}, data / "tasks/points/points20"
    ),
    ("scannet", "points20: is not ScanNet's clicks"): lambda data: (
        data / "tasks/points/points20"
    ).write_text("<html>"),
    ("scannet", "scannetv2_val.txt: is missing"): lambda data: (
        data / "scannetv2_val.txt"
    ).unlink(),
    ("scannet", "lists scene0000_00, a training scan"): lambda data: append(
        data / "scannetv2_val.txt", "scene0000_00"
    ),
    ("scannet", "scene0002_00_vh_clean_2.ply: cannot be read"): lambda data: shutil.rmtree(
        data / "scans/scene0002_00"
    ),
    ("scannet", "combined.tsv: cannot be read"): lambda data: only(data, "*.tsv").unlink(),
    ("scannet", "labels.ply: must label"): lambda data: shutil.copy(
        *sorted(data.glob("scans/*/*.labels.ply"))
    ),
    ("s3dis", "piano_1.txt: is not named"): lambda data: (
        only(data, "*/*/Annotations") / "piano_1.txt"
    ).write_text("1 2 3 4 5 6"),
    ("s3dis", "wall_2.txt: cannot be read as rows of 6"): lambda data: append(
        only(data, "*/*/*/wall_2.txt"), "1 2"
    ),
    ("semantic3d", "labels: has more rows"): lambda data: append(only(data, "*.labels"), "1\n"),
    ("semantic3d", "labels: has fewer rows"): lambda data: os.truncate(only(data, "*.labels"), 8),
    ("semantic3d", "labels: cannot be read"): lambda data: only(data, "*.labels").unlink(),
    ("pointcept", "coord.npy: cannot be read"): lambda data: np.save(
        only(data, "val/*/coord.npy"), np.array([{}])
    ),
    ("pointcept", "labels must have shape"): lambda data: np.save(
        only(data, "val/*/segment20.npy"), np.zeros(3, int)
    ),
}


@pytest.mark.parametrize(("layout", "cause"), FAULTS)
def test_a_faulty_download_is_refused(layout, cause, tmp_path):
    FAULTS[layout, cause](data := make(layout, tmp_path))
    with pytest.raises(vibus.InputError, match=cause):
        vibus.run(data, tmp_path / "run", **SMALL, preset=layout.replace("pointcept", "scannet"))
    assert not (tmp_path / "run").exists()


@given(st.integers(1, 300), st.integers(1, 2000), st.sampled_from(["\n", "\r\n"]))
def test_semantic3d_streams_the_same_in_blocks_of_any_size(tmp_path_factory, count, size, ending):
    rng, folder = np.random.default_rng(count), tmp_path_factory.mktemp("stream")
    rows = np.c_[rng.normal(0, 0.1, (count, 3)).round(3), rng.integers(1, 256, (count, 4))]
    ids = rng.integers(0, 9, count)
    np.savetxt(folder / "sg28_station4_rgb.txt", rows, "%g", newline=ending)
    np.savetxt(folder / "sg28_station4_rgb.labels", ids, "%d", newline=ending)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(semantic3d, "blocks", lambda path, *_: text.blocks(path, size))
        (scan,) = find_dataset(folder).val
        scene, ((kept, stored_ids),) = scan.read(), scan.original_points()
    cubes = np.floor(rows[:, :3] / 0.06)
    assert (stored_ids == ids).all() and len(scene) == len(np.unique(cubes, axis=0))
    assert (np.floor(scene.xyz / 0.06)[kept] == cubes).all()
    first = np.unique(kept, return_index=True)[1]
    assert (scene.color == rows[first, 4:]).all() and (scene.labels == ids[first]).all()
