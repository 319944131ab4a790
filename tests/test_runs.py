import json
import shutil
from dataclasses import replace

import laspy
import numpy as np
import pytest
from conftest import QUICK
from PIL import Image
from sklearn.metrics import jaccard_score
from test_files import write_frame

import vibus
from vibus.runs.settings import INGREDIENTS, STAGES
from vibus.runs.thresholds import save_thresholds


def learned(run):
    """Everything that training produced."""
    weights = [path.read_bytes() for path in sorted(run.path.glob("*/weights.safetensors"))]
    return weights, run.point_values(0, "labels")["labels"].tolist()


def finished_at(path):
    records = [path / stage / "stage.json" for stage in STAGES]
    return {record.parent.name: record.stat().st_mtime_ns for record in records if record.exists()}


def rewrite(path, **changes):
    scene = replace(vibus.read(path), **changes)
    path.unlink()
    vibus.write(scene, path)


@pytest.fixture
def data(rooms, tmp_path):
    return shutil.copytree(rooms, tmp_path / "data")


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained.path, tmp_path / "run")


@pytest.mark.parametrize(
    ("listed", "options"),
    [(True, {}), (False, {}), (True, {"recipe": "paper"}), (True, {"pick": "suggested"})],
)
def test_scrambling_hidden_and_validation_labels_changes_no_prediction(
    data, tmp_path, listed, options
):
    if not listed:
        (data / "classes.csv").unlink()
    honest, rng = vibus.run(data, tmp_path / "honest", **QUICK | options), np.random.default_rng(0)
    clicks = np.load(honest.path / "clicks.npz")
    for number, path in enumerate(sorted(data.glob("*/*.ply"))):
        labels = vibus.read(path).labels
        scrambled = rng.integers(*((1, 8) if listed else (0, 30)), len(labels))
        clicked = clicks["point"][clicks["scene"] == number]
        scrambled[clicked] = labels[clicked]
        rewrite(path, labels=scrambled, instances=rng.permutation(len(labels)))
    scrambled = vibus.run(data, tmp_path / "scrambled", **QUICK | options)
    scene = vibus.read(data / "val/room02.ply")
    assert learned(scrambled) == learned(honest)
    assert (scrambled.predict(scene) == honest.predict(scene)).all()
    assert scrambled.metrics["miou"] != honest.metrics["miou"]


def test_one_changed_click_changes_the_model(data, out, trained):
    """The control for the test above, and new clicks need `update`."""
    room, point = vibus.read(data / "train/room00.ply"), np.load(out / "clicks.npz")["point"][0]
    click = [*room.xyz[point], 1 if room.labels[point] != 1 else 2]
    (data / "train/room00.ply.clicks.csv").write_text("x,y,z,class\n" + ",".join(map(str, click)))
    with pytest.raises(vibus.InputError, match="the training labels or photos affect finetune"):
        vibus.run(data, out, **QUICK)
    assert learned(vibus.open_run(out)) == learned(trained)
    before = finished_at(out)
    assert learned(vibus.run(data, out, **QUICK, update=True)) != learned(trained)
    assert finished_at(out)["pretrain"] == before["pretrain"]


def test_a_run_records_what_it_did(trained):
    metrics = json.loads((trained.path / "metrics.json").read_text())
    assert metrics["format"] == 1 and list(metrics["stages"]) == list(STAGES)
    assert metrics["miou"] == metrics["stages"]["retrain"]["miou"] > 0
    assert metrics["protocol"]["clicks"] == 60 == len(np.load(trained.path / "clicks.npz")["label"])
    for name, mixture in trained.mixtures.items():
        values = trained.point_values(1, "predicted", "uncertainty", "spectrum", "labels")
        own = values["predicted"] == trained.classes.find_name(name)
        kept = mixture.keeps(np.c_[values["uncertainty"], values["spectrum"]][own])
        assert (kept == (values["labels"][own] >= 0)).all()


@pytest.mark.parametrize("strategy", ["uncertainty", "spectrum"])
def test_another_strategy_redoes_only_the_last_two_stages(rooms, out, trained, strategy):
    before = finished_at(out)
    run = vibus.run(rooms, out, **QUICK | {"strategy": strategy}, update=True)
    assert [s for s, time in finished_at(out).items() if time != before[s]] == [
        "harvest",
        "retrain",
    ]
    assert {len(mixture.families) for mixture in run.mixtures.values()} == {1}
    assert learned(run)[1] != learned(trained)[1]


def test_saved_thresholds_redo_the_last_two_stages(rooms, out, trained):
    before = finished_at(out)
    save_thresholds(out, "joint", {"wall": 0.25})
    with pytest.raises(vibus.InputError, match="the saved thresholds affect harvest, retrain"):
        vibus.run(rooms, out, **QUICK)
    run = vibus.run(rooms, out, **QUICK, update=True)
    assert [s for s, time in finished_at(out).items() if time != before[s]] == [
        "harvest",
        "retrain",
    ]
    scenes = [run.point_values(scene, "predicted", "labels") for scene in (0, 1)]
    predicted, labels = (np.concatenate([s[name] for s in scenes]) for name in scenes[0])
    kept = labels[predicted == run.classes.find("wall")] >= 0
    assert kept.mean() == pytest.approx(0.25, abs=0.02) and learned(run)[0] != learned(trained)[0]
    assert vibus.run(rooms, out, **QUICK).metrics == run.metrics


def test_the_control_trains_as_long_without_pseudo_labels(rooms, out, trained):
    control = vibus.run(rooms, out, **QUICK | {"strategy": "none"}, update=True)
    assert list(control.metrics["stages"]) == ["pretrain", "finetune", "retrain"]
    losses = [
        json.loads((path / "retrain/stage.json").read_text())["losses"]
        for path in (out, trained.path)
    ]
    assert len(losses[0]) == len(losses[1]) and losses[0] != losses[1]


def test_no_class_is_starved_of_pseudo_labels(trained):
    scenes = [trained.point_values(scene, "predicted", "labels") for scene in (0, 1)]
    predicted, labels = (np.concatenate([s[name] for s in scenes]) for name in scenes[0])
    for number in np.unique(predicted):
        assert (labels == number).sum() >= int(0.69 * (predicted == number).sum())


@pytest.mark.parametrize("ingredient", INGREDIENTS)
def test_leaving_out_an_ingredient_changes_the_run(rooms, tmp_path, trained, ingredient):
    run = vibus.run(rooms, tmp_path / "run", **QUICK, without=ingredient, until="harvest")
    assert (
        run.point_values(0, "labels")["labels"] != trained.point_values(0, "labels")["labels"]
    ).any()


def test_another_recipe_chooses_its_own_settings(rooms, out):
    run = vibus.run(rooms, out, **QUICK, recipe="paper", update=True, until="finetune")
    assert run.settings.network == "tiny" and not (out / "retrain").exists()


def test_new_validation_labels_are_scored_without_training(data, out, trained):
    before = finished_at(out)
    rewrite(data / "val/room02.ply", labels=trained.predict(vibus.read(data / "val/room02.ply")))
    assert vibus.run(data, out, **QUICK).metrics["miou"] == 100 and finished_at(out) == before


def test_stored_settings_repeat_a_run(rooms, tmp_path, trained):
    again = vibus.run(rooms, tmp_path / "again", settings=trained.path / "settings.json")
    assert learned(again) == learned(trained)


def test_init_starts_from_another_runs_backbone(rooms, tmp_path, trained):
    run = vibus.run(rooms, tmp_path / "next", init=trained.path, until="pretrain")
    assert run.backbone().conv0p1s1.kernel.equal(trained.backbone().conv0p1s1.kernel)
    # A smaller budget must not inherit what a larger one learnt from the same scans' labels.
    fewer = vibus.run(rooms, tmp_path / "fewer", points=9, init=trained.path, until="pretrain")
    assert fewer.backbone().conv0p1s1.kernel.equal(trained.backbone("pretrain").conv0p1s1.kernel)
    assert not fewer.backbone().conv0p1s1.kernel.equal(run.backbone().conv0p1s1.kernel)
    with pytest.raises(vibus.InputError, match="no fine-tuned model"):
        run.predict(vibus.read(rooms / "val/room02.ply"))
    with pytest.raises(vibus.InputError, match="has network micro"):
        vibus.run(rooms, tmp_path / "wider", init=trained.path, network="small")
    with pytest.raises(vibus.InputError, match="has recipe default"):
        vibus.run(rooms, tmp_path / "other", init=trained.path, recipe="paper")


def test_init_brings_no_label_of_a_copied_or_validation_scan(rooms, data, tmp_path, trained):
    pretrained = trained.backbone("pretrain").conv0p1s1.kernel
    (data / "train/room00.ply").rename(data / "train/renamed.ply")
    (data / "train/room01.ply").unlink()
    part = vibus.run(data, tmp_path / "part", points=9, init=trained.path, until="pretrain")
    (data / "train/renamed.ply").replace(data / "val/renamed.ply")
    (data / "val/room02.ply").replace(data / "train/room02.ply")
    swapped = vibus.run(data, tmp_path / "swapped", init=trained.path, until="pretrain")
    assert all(run.backbone().conv0p1s1.kernel.equal(pretrained) for run in (part, swapped))
    heir = vibus.run(rooms, tmp_path / "heir", init=trained.path, until="pretrain")
    with pytest.raises(vibus.InputError, match="saw labels which this run may not see"):
        vibus.run(rooms, tmp_path / "third", points=9, init=heir.path, until="pretrain")


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_dry_run_writes_nothing(rooms, tmp_path, capsys, recipe):
    assert vibus.run(rooms, tmp_path / "run", **QUICK, recipe=recipe, dry_run=True) is None
    assert "expected seconds" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_bare_scan_with_named_clicks_is_enough(rooms, tmp_path, capsys):
    room = vibus.read(rooms / "train/room00.ply")
    vibus.write(vibus.Scene(room.xyz + 5e6), tmp_path / "scan.laz")
    points = np.flatnonzero(room.labels <= 2)[::40]
    rows = [
        f"{x},{y},{z},{['<b>x</b>', '=1+1'][c - 1]}"
        for (x, y, z), c in zip(room.xyz[points] + 5e6, room.labels[points])
    ]
    (tmp_path / "scan.laz.clicks.csv").write_text("\n".join(["x,y,z,class", *rows]))
    run = vibus.run(
        tmp_path / "scan.laz", tmp_path / "run", **QUICK | {"points": None, "finetune_steps": 40}
    )
    assert run.metrics["miou"] is None and run.settings.channels == "none"
    assert "cross-validated on the clicks" in capsys.readouterr().out
    assert run.metrics["stages"]["finetune"]["estimate"]["iou"]["<b>x</b>"] > 70
    is_floor = run.predict(vibus.Scene(room.xyz)) == run.classes.ids["<b>x</b>"][0]
    assert (is_floor == (room.labels == 1))[room.labels <= 2].mean() > 0.85


def test_predicted_laz_files_score_the_same_with_laspy_alone(rooms, tmp_path):
    for path in rooms.glob("*/*.ply"):
        room = vibus.read(path)
        scene = vibus.Scene(room.xyz + 6e6, room.color, labels=room.labels + 1)
        vibus.write(scene, tmp_path / "data" / path.parent.name / f"{path.stem}.laz")
    (tmp_path / "data/classes.csv").write_text("id,name\n2,floor\n3,wall\n6,seat\n5,seat\n")
    run = vibus.run(tmp_path / "data", tmp_path / "run", **QUICK | {"strategy": "uncertainty"})
    (path,) = vibus.predict(run, tmp_path / "data/val", tmp_path / "out")
    las = laspy.read(path)
    truth = np.where(las.original_classification == 5, 6, las.original_classification)
    scored = np.isin(truth, [2, 3, 6])
    assert set(las.classification) <= {2, 3, 6}
    miou = 100 * jaccard_score(truth[scored], np.array(las.classification)[scored], average="macro")
    assert (
        miou == pytest.approx(run.metrics["miou"]) == vibus.evaluate(run, tmp_path / "data")["miou"]
    )


def test_frames_are_labelled_as_images(tmp_path):
    for name in range(10):  # enough for the spectrum to use worker processes
        write_frame(tmp_path / "data", name)
    run = vibus.run(
        tmp_path / "data", tmp_path / "run", **QUICK | {"finetune_steps": 40}, image_features="none"
    )
    (path,) = vibus.predict(run, tmp_path / "data/depth/3.png", tmp_path / "out")
    assert path == tmp_path / "out/label/3.png"
    image = np.asarray(Image.open(path))
    assert (image[:2] == 0).all() and (image[2:] == np.where(np.arange(32) < 16, 4, 9)).mean() > 0.9


def test_a_scan_without_labels_or_with_one_point_still_trains(data, tmp_path):
    rewrite(data / "train/room01.ply", labels=None)
    vibus.write(
        vibus.Scene(np.ones((1, 3)), np.ones((1, 3)), labels=np.array([1])), data / "train/z.ply"
    )
    run = vibus.run(data, tmp_path / "run", **QUICK, voxel_size=0.3, crop_points=500)
    assert (run.point_values(1, "labels")["labels"] >= 0).any()


def test_an_update_keeps_how_the_scans_are_read(data, tmp_path):
    for scan in data.glob("*/*.ply"):
        x, y, z = vibus.read(scan).xyz.T
        rewrite(scan, xyz=np.c_[x, z, -y] * 1000)
    first = vibus.run(data, tmp_path / "run", **QUICK, up="y", units="mm", until="pretrain")
    before = finished_at(first.path)
    again = vibus.run(data, first.path, **QUICK, update=True, until="pretrain")
    assert (again.settings.up, again.settings.units) == ("y", "mm")
    assert finished_at(first.path) == before


def test_clicked_names_mean_the_same_in_a_predicted_las_file(rooms, tmp_path):
    room = vibus.read(rooms / "train/room00.ply")
    for name in ("scan.ply", "new.laz"):
        vibus.write(vibus.Scene(room.xyz), tmp_path / name)
    points = np.flatnonzero(room.labels <= 2)[::40]
    rows = [
        f"{x},{y},{z},{'ground' if id_ == 1 else 'wall'}"
        for (x, y, z), id_ in zip(room.xyz[points], room.labels[points])
    ]
    (tmp_path / "scan.ply.clicks.csv").write_text("\n".join(["x,y,z,class", *rows]))
    run = vibus.run(tmp_path / "scan.ply", tmp_path / "run", **QUICK, until="finetune")
    with pytest.raises(vibus.InputError, match="out is a folder"):
        vibus.predict(run, tmp_path / "new.laz", tmp_path / "out.laz")
    written = laspy.read(vibus.predict(run, tmp_path / "new.laz", tmp_path / "out")[0])
    assert set(written.classification) == {2, 23}
    assert (written.classification[room.labels == 1] == 2).mean() > 0.8
