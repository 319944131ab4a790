"""The usual way to start: unlabelled scans, named clicks and no classes.csv."""

import numpy as np
import pytest

import vibus

SHORT = {"pretrain_steps": 0, "finetune_steps": 2, "until": "finetune"}
LINE = np.arange(200)[:, None] * [0.1, 0, 0]


def click(scan, *names):
    rows = [f"{x},0,0,{name}" for x, name in enumerate(names)]
    scan.with_name(f"{scan.name}.clicks.csv").write_text("\n".join(["x,y,z,class", *rows]))


@pytest.fixture
def run(tmp_path):
    for split in ("train", "val"):
        vibus.write(vibus.Scene(LINE), tmp_path / "data" / split / "a.ply")
    click(tmp_path / "data/train/a.ply", "path", "tree")
    return vibus.run(tmp_path / "data", tmp_path / "run", **SHORT)


def test_new_clicks_never_renumber_a_class(run, tmp_path):
    click(tmp_path / "data/val/a.ply", "bench")
    assert vibus.run(tmp_path / "data", run.path, **SHORT).classes.ids == {
        "path": [23],
        "tree": [24],
    }
    click(tmp_path / "data/train/a.ply", "arch", "tree", "path")
    updated = vibus.run(tmp_path / "data", run.path, **SHORT, update=True)
    assert updated.classes.ids == {"path": [23], "tree": [24], "arch": [26]}


def test_a_prediction_can_be_corrected_with_the_same_names(run, tmp_path):
    (labelled,) = vibus.predict(run, tmp_path / "data/val", tmp_path / "out")
    click(labelled, "tree", "path")
    assert [entry["name"] for entry in vibus.info(labelled)["classes"]] == ["path", "tree"]


def test_a_class_that_the_run_never_saw_scores_zero(run, tmp_path):
    labels = np.where(np.arange(200) < 50, 9, run.predict(vibus.Scene(LINE)))
    vibus.write(vibus.Scene(LINE, labels=labels), tmp_path / "truth.ply")
    scores = vibus.evaluate(run, tmp_path / "truth.ply")
    assert scores["iou"]["9"] == 0 and scores["accuracy"] == 75


def test_inferred_names_are_matched_by_id(tmp_path):
    vibus.write(vibus.Scene(LINE, labels=np.arange(200) % 2 + 4), tmp_path / "data/a.las")
    run = vibus.run(tmp_path / "data", tmp_path / "run", **SHORT)
    (tmp_path / "data/classes.csv").write_text("id,name\n4,plants\n5,plants\n")
    assert vibus.evaluate(run, tmp_path / "data")["iou"] == {"plants": 100}


def test_misnamed_clicks_beside_one_scan_are_noticed(tmp_path):
    vibus.write(vibus.Scene(LINE), tmp_path / "yard.laz")
    (tmp_path / "yard.clicks.csv").touch()
    with pytest.raises(vibus.InputError, match="Rename it yard.laz.clicks.csv"):
        vibus.info(tmp_path / "yard.laz")
