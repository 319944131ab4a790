"""Users' own folders and files, from finding the scans to the predicted copies."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import laspy
import numpy as np
import pytest
from PIL import Image
from pypcd4 import PointCloud
from pyproj import CRS
from test_files import write_frame

import vibus
from vibus.explore.edits import Label
from vibus.explore.labelling import Labelling
from vibus.explore.scans import OpenScan
from vibus.explore.viewer import Viewer
from vibus.scenes.clicks import click_position, read_clicks
from vibus.scenes.datasets import class_numbers, classes_of, find_dataset, read_scenes
from vibus.scenes.layouts.miniatures import write_pointcept, write_scannet
from vibus.scenes.options import ReadOptions

CLOUD = vibus.Scene(np.random.default_rng(0).random((30, 3)))


@pytest.fixture(scope="module")
def room(rooms):
    return vibus.read(rooms / "val/room02.ply")


def names(folder):
    return [scan.name for scan in find_dataset(folder).train]


def add_strays(folder):
    (folder / "README.txt").write_bytes("Relevé du 3 mai 2024\n1 2 3\n".encode("cp1252"))
    (folder / "notes.txt").write_text("")
    (folder / "classes.csv").write_text("id,name\n1,wall\n")
    (folder / "old clicks.csv").write_text("x,y,z,class\n0,0,0,wall\n")
    np.savetxt(folder / "pose.txt", np.eye(4))
    np.save(folder / "features.npy", np.zeros((30, 384)))
    np.savez(folder / "weights.npz", bias=np.zeros(3))


def test_stray_files_are_not_scans(tmp_path, capsys):
    add_strays(tmp_path)
    for name in ("a.txt", "b.csv", "c.npz"):
        vibus.write(CLOUD, tmp_path / name)
    assert names(tmp_path) == ["a.txt", "b.csv", "c.npz"]
    vibus.write(CLOUD, tmp_path / "d.ply")
    (tmp_path / "a.txt.clicks.csv").write_text("x,y,z,class\n")
    assert names(tmp_path) == ["a.txt", "d.ply"] and "b.csv: passed over" in capsys.readouterr().err


def test_stray_files_may_lie_beside_the_splits(tmp_path):
    vibus.write(CLOUD, tmp_path / "train/a.ply")
    vibus.write(CLOUD, tmp_path / "control points.csv")
    add_strays(tmp_path)
    assert names(tmp_path) == ["a.ply"]


@pytest.mark.parametrize("write", [write_scannet, write_pointcept])
def test_misnamed_clicks_in_a_benchmark_are_refused(tmp_path, write):
    scan = find_dataset(data := write(tmp_path / "data")).train[0].path
    ((scan if scan.is_dir() else scan.parent) / "my.clicks.csv").write_text("x,y,z,class\n")
    with pytest.raises(vibus.InputError, match=f"my.clicks.csv.*{scan.name}.clicks.csv"):
        find_dataset(data)


def test_label_images_alone_give_the_classes(tmp_path):
    write_frame(tmp_path / "a.ply.views", "0")
    seen = vibus.read(tmp_path / "a.ply.views/depth/0.png")
    vibus.write(vibus.Scene(seen.xyz), tmp_path / "a.ply")
    info = vibus.info(tmp_path)
    assert [each["ids"] for each in info["classes"]] == [[4], [9]] and info["label_images"] == 1


def test_clicks_and_the_viewer_on_an_untidy_scan(tmp_path):
    """In millimetres with y up, with a row that has no position and every point ten times."""
    post = np.repeat(np.arange(5)[:, None] * [0, 1000, 0], 10, axis=0)
    np.savetxt(tmp_path / "a.xyz", np.r_[[[np.nan] * 3], post])
    (tmp_path / "a.xyz.clicks.csv").write_text("x,y,z,class\n0,4010,0,top\n0,0,0,foot\n")
    dataset = find_dataset(tmp_path, ReadOptions(up="y", units="mm"))
    (scene,) = scenes = read_scenes(dataset.train)
    labels = class_numbers(dataset.train[0], scene, classes_of(dataset, scenes))
    assert scene.upright(labels == 0).tolist() == [[0, 0, 4]] and len(scene) == 50
    assert np.ptp(Viewer(dataset).view.stage.points, axis=0).argmax() == 2


def test_suggestions_and_new_clicks_are_in_the_files_own_coordinates(room, tmp_path):
    stored = (room.xyz[:, [0, 2, 1]] * [1, 1, -1] / 0.3048).round(4)
    np.savetxt(tmp_path / "a.xyz", np.r_[[[np.nan] * 3], stored])
    (spot,) = vibus.suggest(tmp_path, count=1, up="y", units="ft")
    assert [spot[axis] for axis in "xyz"] == stored[spot["point"]].tolist()
    dataset = find_dataset(tmp_path, ReadOptions(up="y", units="ft"))
    Labelling(OpenScan(dataset, dataset.train[0])).set(spot["point"], Label("wall"))
    (click,) = read_clicks(tmp_path / "a.xyz")
    assert np.allclose(click_position(click), stored[spot["point"]])


def test_rows_without_a_position_and_duplicates(trained, room, tmp_path):
    twice = replace(
        room,
        xyz=np.r_[room.xyz, room.xyz],
        color=np.r_[room.color, room.color],
        labels=None,
        instances=None,
    )
    vibus.write(twice, path := tmp_path / "a.pcd")
    records = (cloud := PointCloud.from_path(path)).pc_data.copy()
    records["y"][[0, 7]] = np.nan
    PointCloud(cloud.metadata, records).save(path)
    out = PointCloud.from_path(vibus.predict(trained, path, tmp_path / "out")[0]).pc_data
    assert np.array_equal(out["y"], records["y"], equal_nan=True)
    assert np.flatnonzero(out["label"] == -1).tolist() == [0, 7] and out["confidence"][7] == 0
    first, second = np.split(out["label"], 2)
    assert (first[8:] == second[8:]).all() and 0 < out["confidence"][8:].min() <= 1
    assert vibus.info(path)["without_position"] == 2


def test_feet_and_y_up_give_the_labels_of_metres(trained, room, tmp_path):
    vibus.write(replace(room, xyz=room.xyz / 0.3048), tmp_path / "feet.las")
    las = laspy.read(tmp_path / "feet.las")
    las.header.add_crs(CRS("EPSG:2992"))
    las.write(tmp_path / "feet.las")
    vibus.write(replace(room, xyz=room.xyz[:, [0, 2, 1]] * [1e3, 1e3, -1e3]), tmp_path / "mm.npz")
    scans = [tmp_path / "feet.las", tmp_path / "mm.npz"]
    for out in vibus.predict(trained, scans, tmp_path / "out", up="y", units="mm"):
        assert (vibus.read(out).labels == trained.predict(room)).mean() > 0.99


def test_a_frame_gets_a_confidence_image_and_never_labels_in_its_own_folder(trained, tmp_path):
    depth = write_frame(tmp_path / "data", "7")
    shutil.rmtree(tmp_path / "data/label")
    with pytest.raises(vibus.InputError, match="is the input itself"):
        vibus.predict(trained, depth, tmp_path / "data")
    vibus.predict(trained, depth, tmp_path / "out")
    confidence = np.asarray(Image.open(tmp_path / "out/confidence/7.png"))
    assert ((confidence > 0) == (np.asarray(Image.open(depth)) > 0)).all()


def test_no_link_leads_a_prediction_onto_a_scan(trained, rooms, tmp_path):
    scan = rooms / "val/room02.ply"
    (tmp_path / "folder").symlink_to(scan.parent)
    for folder, target in {"file": scan, "nowhere": tmp_path / "missing"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / scan.name).symlink_to(target)
    for out, cause in {
        "folder": "input itself",
        "file": "input itself",
        "nowhere": "exists",
    }.items():
        with pytest.raises(vibus.InputError, match=cause):
            vibus.predict(trained, scan, tmp_path / out)
    with pytest.raises(vibus.InputError, match="the same name"):
        vibus.predict(trained, [scan, shutil.copy(scan, tmp_path / "ROOM02.PLY")], tmp_path / "out")


# A stand-in for a run, which labels one scan and then waits to be stopped.
STALLING = """
import signal, sys, time
from pathlib import Path
from types import SimpleNamespace as Stub
import numpy as np
from vibus.runs.predictions import predict_files
from vibus.scenes.classes import Classes

def label(scene):
    if scene.name.endswith("b.ply"):
        print("halfway", flush=True)
        time.sleep(600)
    return Stub(ids=np.ones(len(scene), int), confidence=np.ones(len(scene)), objects=None)

signal.signal(signal.SIGINT, signal.default_int_handler)
manifest = Stub(inputs=Stub(fields=[]))
run = Stub(classes=Classes({"wall": [1]}, False), label=label, manifest=manifest)
predict_files(run, [sys.argv[1]], Path(sys.argv[2]))
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_prediction_leaves_nothing(tmp_path, stop):
    for name in ("a.ply", "b.ply"):
        vibus.write(CLOUD, tmp_path / "data" / name)
    command = [sys.executable, "-c", STALLING, tmp_path / "data", out := tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"halfway\n" and list(out.glob(".*/a.ply"))
        os.killpg(process.pid, stop)
        process.communicate()  # ends when the sweeper has closed the pipe too
    assert not list(out.iterdir())
