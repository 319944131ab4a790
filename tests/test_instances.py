"""`--task instance`, from clicks to scores and files."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from zipfile import ZipFile

import laspy
import numpy as np
import pytest
from conftest import QUICK, through_papermill
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from plyfile import PlyData
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from test_files import write_frame
from test_runs import learned, rewrite

import vibus
from vibus.cli import main
from vibus.method.grouping import Votes, chains, find_objects, peaks
from vibus.scenes.classes import read_classes
from vibus.scenes.clicks import clicks_file, read_clicks
from vibus.scenes.datasets import find_dataset
from vibus.scenes.layouts import miniatures
from vibus.scenes.rooms import generate_room

INSTANCE = QUICK | {"task": "instance", "points": 200, "strategy": "uncertainty"}
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.fixture(scope="module")
def finder(rooms, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "finder"
    return vibus.run(rooms, out, **INSTANCE | {"finetune_steps": 60, "voxel_size": 0.15})


@given(generators, st.integers(1, 8), st.sampled_from([chains, peaks]))
def test_tight_votes_give_back_their_objects(rng, count, grouping):
    truth = rng.integers(0, count, 400)
    centres = rng.permutation(np.argwhere(np.ones((3, 3, 3))))[:count] * 20.0 - 20
    xyz = centres[truth] + rng.normal(0, 5, (400, 3))
    groups, _ = grouping(xyz, centres[truth] - xyz + rng.normal(0, 0.2, (400, 3)))
    assert adjusted_rand_score(truth, groups) == 1


@given(generators)
def test_chains_are_those_of_every_pair(rng):
    """On this lattice each vote has a bin to itself, so pooling changes nothing."""
    spots = np.unique(rng.integers(0, 9, (150, 3)), axis=0) * 0.9
    expected = connected_components(cdist(spots, spots) < 1.5)[1]
    assert adjusted_rand_score(expected, chains(spots, np.zeros_like(spots))[0]) == 1


@pytest.mark.parametrize("grouping", [chains, peaks])
def test_votes_on_one_spot_take_memory_in_proportion(grouping):
    xyz = np.random.default_rng(0).normal(0, 9, (200_000, 3))
    tracemalloc.start()
    votes = Votes(xyz, -xyz, np.ones((len(xyz), 1)), np.arange(len(xyz)))
    objects = find_objects(votes, np.array([True]), grouping)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(objects) == 1 and (objects.of_point == 0).all() and peak < 400 * len(xyz)


def test_a_run_learns_where_centres_are(finder, rooms):
    room = vibus.read(rooms / "train/room00.ply")
    cloud = finder.manifest.inputs.cloud(room)
    votes, furniture = finder.segmenter().votes(cloud), room.labels > 2
    centres = np.array(
        [cloud.xyz[room.instances == id_].mean(0) for id_ in room.instances[furniture]]
    )
    aims = (votes.xyz + votes.offsets)[votes.of_point][furniture]
    before, after = (
        np.linalg.norm(x - centres, axis=1).mean() for x in (cloud.xyz[furniture], aims)
    )
    assert after < 0.85 * before
    grown = finder.point_values(0, "objects")["objects"]
    assert (grown >= 0).sum() > 3 * 200 * furniture.mean()  # far more than the clicks
    assert furniture[grown >= 0].mean() > 0.7 > 2 * furniture.mean()
    assert adjusted_rand_score(room.instances[grown >= 0], grown[grown >= 0]) > 0.7


def test_scores_are_reported_everywhere(finder, rooms, capsys):
    metrics = json.loads((finder.path / "metrics.json").read_text())
    assert metrics["ap50"] == metrics["stages"]["retrain"]["ap50"] and metrics["ap25"] > 0
    room = vibus.read(rooms / "val/room02.ply")
    sizes = np.bincount(room.instances[room.labels > 2])
    assert metrics["stages"]["retrain"]["objects"] == (sizes >= 100).sum()
    assert vibus.evaluate(finder, rooms)["ap25"] == metrics["ap25"]
    assert (
        main(["evaluate", str(finder.path), str(rooms)]) == 0 and "AP50" in capsys.readouterr().out
    )
    report = (finder.path / "report.html").read_text(encoding="utf-8")
    assert "<h2>Objects</h2>" in report and f"AP50 {metrics['ap50']:.1f}" in report


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_hidden_masks_change_nothing(rooms, tmp_path, recipe):
    data, rng = shutil.copytree(rooms, tmp_path / "data"), np.random.default_rng(0)
    honest = vibus.run(data, tmp_path / "honest", **INSTANCE, recipe=recipe)
    clicks = np.load(honest.path / "clicks.npz")
    for number, path in enumerate(sorted(data.glob("*/*.ply"))):
        ids, clicked = vibus.read(path).instances, clicks["point"][clicks["scene"] == number]
        scrambled = rng.integers(0, 30, len(ids))
        scrambled[clicked] = ids[clicked]
        rewrite(path, instances=scrambled)
    assert learned(vibus.run(data, tmp_path / "scrambled", **INSTANCE, recipe=recipe)) == learned(
        honest
    )
    rewrite(data / "train/room00.ply", instances=np.zeros(len(generate_room(0, 0.18)), int))
    with pytest.raises(vibus.InputError, match="the training labels or photos affect finetune"):
        vibus.run(data, tmp_path / "scrambled", **INSTANCE, recipe=recipe)


def test_data_without_instances_is_refused_before_training(rooms, tmp_path, capsys):
    data = shutil.copytree(rooms, tmp_path / "data")
    for path in data.glob("train/*.ply"):
        rewrite(path, instances=None)
    assert main(["run", str(data), "--out", str(tmp_path / "run"), "--task", "instance"]) == 2
    assert "no training label has an instance id" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("suffix", [".ply", ".laz"])
def test_predicted_files_hold_instances_and_keep_the_old_ones(finder, rooms, tmp_path, suffix):
    room = vibus.read(rooms / "val/room02.ply")
    vibus.write(room, scan := tmp_path / f"room{suffix}")
    (path,) = vibus.predict(finder, scan, tmp_path / "out")
    stored = laspy.read(path) if suffix == ".laz" else PlyData.read(path)["vertex"]
    ids, objects = finder.segment(vibus.read(scan))
    found = np.array(stored["instance"])
    assert (np.array(stored["original_instance"]) == room.instances).all() and len(objects) > 1
    assert (found[found > 0] - 1 == objects.of_point[found > 0]).all() and (
        found[ids <= 2] == -1
    ).all()
    assert (objects.classes[found[found > 0] - 1] == ids[found > 0]).all()
    assert (vibus.read(path).instances == found).all()


def test_a_frame_gets_an_instance_image(tmp_path):
    write_frame(data := tmp_path / "data", 0)
    labels = np.asarray(Image.open(data / "label/0.png"))
    (data / "instance").mkdir(exist_ok=True)
    Image.fromarray((labels == 9).astype(np.uint8) * 5).save(data / "instance/0.png")
    run = vibus.run(
        data, tmp_path / "run", **INSTANCE | {"finetune_steps": 40}, image_features="none"
    )
    vibus.predict(run, data, tmp_path / "out")
    label, instance = (
        np.asarray(Image.open(tmp_path / f"out/{k}/0.png")) for k in ("label", "instance")
    )
    assert run.classes.things == ["9"] and not instance[label != 9].any()
    assert (instance[label == 9] > 0).mean() > 0.8


@pytest.mark.parametrize("layout", ["scannet", "pointcept", "s3dis"])
def test_benchmarks_have_their_instances(layout, tmp_path):
    dataset = find_dataset(getattr(miniatures, f"write_{layout}")(tmp_path / "data"))
    for seed, scan in enumerate(dataset.train):
        expected = generate_room(seed, 0.18).instances
        sizes = [np.unique(ids, return_counts=True)[1] for ids in (scan.read().instances, expected)]
        if layout == "s3dis":  # in the order of the files, and less the floor's damaged row
            assert sorted(sizes[0]) == sorted(sizes[1] - (np.arange(len(sizes[1])) == 0))
        else:
            assert adjusted_rand_score(scan.read().instances, expected) == 1


def test_a_scannet_submission_through_papermill(tmp_path):
    data, path = miniatures.write_scannet(tmp_path / "data"), tmp_path / "submission.zip"
    where = {"data": str(data), "out": str(tmp_path / "run"), "submission": str(path)}
    through_papermill(tmp_path, **where, **INSTANCE | {"finetune_steps": 30}, until="finetune")
    _, objects = vibus.open_run(tmp_path / "run").segment(find_dataset(data).test[0].read())
    with ZipFile(path) as archive:
        lines = [line.split() for line in archive.read("scene0003_00.txt").decode().splitlines()]
        assert len(lines) == len(objects) > 0
        for number, (mask, id_, score) in enumerate(lines):
            assert (np.loadtxt(archive.open(mask)) == (objects.of_point == number)).all()
            assert int(id_) == objects.classes[number] > 2 and 0 <= float(score) <= 1


def test_objects_clicked_in_the_annotator_train_and_show(tmp_path):
    room, scan = generate_room(0, spacing=0.18), tmp_path / "room.ply"
    vibus.write(replace(room, labels=None, instances=None), scan)
    first = np.flatnonzero(room.labels == 1)[0]
    clicks_file(scan).write_text("Z;Y;X;Class\r\n{2};{1};{0};floor\r\n".format(*room.xyz[first]))
    annotator = vibus.annotate(
        scan, tmp_path / "run", ["floor", "cabinet"], pretrain_steps=0, finetune_steps=20
    )
    cabinets = np.unique(room.instances[room.labels == 6])
    annotator.press("2")
    for cabinet in cabinets:
        annotator.press("o")
        for point in np.flatnonzero(room.instances == cabinet)[:3]:
            annotator.pick(int(point))
    annotator.press("1")
    annotator.pick(int(point))  # by mistake
    annotator.press("z")
    annotator.pick(int(first + 1))
    saved = [
        (click.text("class"), click.cells.get("instance") or None) for click in read_clicks(scan)
    ]
    objects = [("cabinet", str(n + 1)) for n in range(len(cabinets)) for _ in range(3)]
    assert saved == [("floor", None), *objects, ("floor", None)]
    annotator.train()
    assert annotator.run.classes.things == ["cabinet"] and annotator.color_by.value == "objects"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1,floor,No\n2,chair,YES", ["chair"]),
        ("1,floor,\n2,chair,x", ["chair"]),
        ("1,floor,\n2,chair", None),
        ("1,floor,no\n2,chair,some", "must be yes or no"),
        ("1,chair,no\n2,chair,yes", "both has and has not"),
    ],
)
@pytest.mark.parametrize("column", ["Instances", "instance"])
def test_the_column_of_classes_with_instances(tmp_path, column, rows, expected):
    (path := tmp_path / "classes.csv").write_text(f"id,name,{column}\n{rows}")
    if isinstance(expected, str):
        with pytest.raises(vibus.InputError, match=f"line 3: .*{expected}"):
            read_classes(path)
    else:
        assert read_classes(path).things == expected
