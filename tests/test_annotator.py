"""The annotator never loses what a person wrote, and writes nothing but clicks."""

import shutil

import numpy as np
import pytest
from conftest import QUICK

import vibus
from vibus.cli import main
from vibus.scenes.clicks import clicks_file
from vibus.scenes.datasets import class_numbers, classes_of, find_dataset


@pytest.fixture
def scan(tmp_path):
    """A line of points, with point i at x = i / 2."""
    path = tmp_path / "data/line.ply"
    vibus.write(vibus.Scene(np.c_[np.arange(40) / 2, np.zeros((40, 2))]), path)
    return path


def annotate(scan, *classes):
    return vibus.annotate(scan.parent, scan.parent.with_name("run"), classes)


def as_a_run_reads(scan):
    dataset, scene = find_dataset(scan), vibus.read(scan)
    classes = classes_of(dataset, [scene])
    numbers = class_numbers(dataset.train[0], scene, classes)
    return {int(row): classes.names[numbers[row]] for row in np.flatnonzero(numbers >= 0)}


EDITED = {
    "Excel": '\ufeffTitle;;;;\r\nNote;Class;X;Y;Z\r\n"two\r\nlines";pole;1,49;0;0\r\n;;;;\r\n',
    "tabs": "class\tx\ty\tz\tinstance\npole\t1.5\t0\t0\t7\n",
    "spaces": "//note X Y Z class\nkeep  1.5 0 0 pole\n",
    "bars": "x | y | z | class | who\n1.5 | 0 | 0 | pole | Zoë\n\n",
    "marked header": "\ufeffx,y,z,class\r\n1.5,0,0,pole\r\n",
}


@pytest.mark.parametrize("text", EDITED.values(), ids=EDITED)
@pytest.mark.parametrize("name", ["power line", 'a,b;"c"|d', "=1+1"])
def test_an_edited_file_keeps_its_bytes(scan, text, name):
    clicks_file(scan).write_bytes(text.encode())
    annotator = annotate(scan, name)
    annotator.pick(9)
    assert as_a_run_reads(scan) == {3: "pole", 9: name}
    assert clicks_file(scan).read_bytes().startswith(text.encode())
    annotator.undo()
    assert clicks_file(scan).read_bytes() == text.encode()


def test_relabelling_changes_only_the_class(scan):
    text = "x,y,z,class,note\n1.49,0,0,pole,leaning\n4,0,0,pole\n1.51,0,0,pole,again\n"
    clicks_file(scan).write_text(text)
    annotator = annotate(scan, "tree")
    annotator.pick(3)
    assert clicks_file(scan).read_text() == text.replace("pole,", "tree,")
    annotator.undo()
    assert clicks_file(scan).read_text() == text


def test_edits_made_while_it_is_open_stay(scan):
    annotator = annotate(scan, "tree")
    annotator.pick(2)
    annotator.pick(4)
    clicks_file(scan).write_text("class;x;y;z\nwire;8;0;0\ntree;2,0;0;0\nbush;1;0;0")
    annotator.pick(6)
    assert annotator.labels == {16: "wire", 4: "tree", 2: "bush", 6: "tree"}
    annotator.undo()
    annotator.undo()
    with pytest.raises(vibus.InputError, match="edited in its file"):
        annotator.undo()
    assert as_a_run_reads(scan) == {16: "wire", 2: "bush"}


def test_a_broken_file_is_reported_and_left_alone(scan):
    annotator = annotate(scan, "tree")
    clicks_file(scan).write_text(broken := "x,y,z,class\n1,zero,0,tree\n")
    annotator.view.on_pick(5)
    assert "line.ply.clicks.csv, line 2" in annotator.status.value
    assert clicks_file(scan).read_text() == broken


def test_a_scan_that_cannot_be_read_leaves_the_last_one_open(scan):
    scan.with_name("torn.ply").write_text("ply")
    annotator = annotate(scan, "tree")
    annotator.scan.value = 1
    assert "torn.ply" in annotator.status.value and annotator.scan.label == "line.ply"
    annotator.pick(5)
    assert as_a_run_reads(scan) == {5: "tree"}


def test_listed_classes_are_the_only_ones(scan):
    scan.with_name("classes.csv").write_text("id,name\n4,Tree\n7,pole\n")
    annotator = annotate(scan, "7")
    assert annotator.names == ["Tree", "pole"]
    annotator.new_class.value = "wire"
    assert "is not in its classes.csv" in annotator.status.value and len(annotator.names) == 2


def test_training_keeps_the_runs_settings_and_adds_only_clicks(rooms, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "rooms")
    before = {path: path.read_bytes() for path in data.rglob("*.*")}
    run = vibus.run(data, tmp_path / "run", **QUICK | {"points": None, "strategy": "none"})
    pretrained = (run.path / "pretrain/weights.safetensors").stat().st_mtime_ns
    annotator = vibus.annotate(data, run.path)
    point = int(np.flatnonzero(annotator.opened.scene.labels == 1)[0])
    annotator.press("2")
    annotator.pick(point)
    annotator.train()

    with np.load(run.path / "clicks.npz") as seen:
        (label,) = seen["label"][(seen["scene"] == 0) & (seen["point"] == point)]
    assert run.classes.names[label] == "wall" and annotator.color_by.value == "prediction"
    assert vibus.open_run(run.path).settings == run.settings
    assert (run.path / "pretrain/weights.safetensors").stat().st_mtime_ns == pretrained
    clicks_file(data / "train/room00.ply").unlink()
    assert {path: path.read_bytes() for path in data.rglob("*.*")} == before


def test_a_failed_training_says_why(scan):
    annotator = annotate(scan, "tree")
    annotator.pick(1)
    annotator.guarded(annotator.train)()
    assert "two classes" in annotator.status.value and "busy" not in annotator._dom_classes


def test_bad_input_is_refused_before_jupyterlab_starts(scan, trained, capsys):
    data = str(scan.parent)
    refusals = {
        "is a run on": ["annotate", data, "--out", str(trained.path)],
        "is inside the data": ["annotate", data, "--out", f"{data}/run"],
        "no such file": ["annotate", f"{data}/absent"],
        "is not a vibus run": ["explore", data],
    }
    for cause, command in refusals.items():
        assert main(command) == 2 and cause in capsys.readouterr().err
    assert list(scan.parent.iterdir()) == [scan]
    with pytest.raises(vibus.InputError, match="unknown setting 'point'"):
        vibus.annotate(data, point=3)
