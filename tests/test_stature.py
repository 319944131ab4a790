"""A scan that differs from the training data is labelled rightly, or refused."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import QUICK

import vibus
from vibus.scenes.rooms import generate_room
from vibus.training.inputs import Inputs
from vibus.training.stature import statures

ROOM = generate_room(5, spacing=0.18)
Y_UP = ROOM.xyz[:, [0, 2, 1]] * [1, 1, -1]


@pytest.mark.parametrize("units, factor", [("mm", 1000), ("cm", 100), ("ft", 1 / 0.3048)])
def test_other_units_are_refused_until_they_are_stated(trained, units, factor, capsys):
    scene = replace(ROOM, xyz=ROOM.xyz * factor, name="big.ply")
    with pytest.raises(vibus.InputError, match=f"big.ply: .* give --units {units}"):
        trained.predict(scene)
    assert (trained.predict(replace(scene, units=units)) == trained.predict(ROOM)).mean() > 0.999
    trained.predict(replace(scene, units="m"))
    assert "times the size of the training scans, so" in capsys.readouterr().err


def test_another_up_axis_is_refused_until_it_is_stated(trained):
    with pytest.raises(vibus.InputError, match="Give --up=y"):
        trained.predict(replace(ROOM, xyz=Y_UP))
    assert (trained.predict(replace(ROOM, xyz=Y_UP, up="y")) == trained.predict(ROOM)).all()


@pytest.mark.parametrize("spacing", [0.04, 0.4])
def test_another_density_is_not_refused(trained, spacing):
    room = generate_room(5, spacing)
    assert len(trained.predict(room)) == len(room)


def test_a_bare_floor_is_not_taken_for_a_wall(trained):
    xy = np.random.default_rng(0).random((3000, 2)) * 10
    assert len(trained.predict(vibus.Scene(np.c_[xy, np.zeros(3000)], np.full((3000, 3), 99))))


def test_a_run_on_rooms_labels_100_metres_of_rooms_and_refuses_a_hillside(trained):
    xyz = np.concatenate([ROOM.xyz + [7 * number, 0, 0] for number in range(15)])
    labels = trained.predict(vibus.Scene(xyz, np.tile(ROOM.color, (15, 1)))).reshape(15, -1)
    assert (labels == ROOM.labels).mean() > (trained.predict(ROOM) == ROOM.labels).mean() - 0.05
    xy = np.random.default_rng(0).random((len(ROOM), 2)) * 100
    with pytest.raises(vibus.InputError, match="times the size of the training scans"):
        trained.predict(vibus.Scene(np.c_[xy, 9 * np.sin(xy[:, 0] / 9)], ROOM.color))


def test_a_run_remembers_the_units_and_up_axis_that_it_was_given(tmp_path):
    vibus.write(scene := replace(ROOM, xyz=Y_UP * 1000), tmp_path / "data/a.ply")
    quick = QUICK | {"until": "finetune", "pretrain_steps": 0, "finetune_steps": 2}
    run = vibus.run(tmp_path / "data", tmp_path / "run", units="mm", up="y", **quick)
    assert 0.1 < run.settings.voxel_size < 0.5
    assert (run.predict(scene) == run.predict(replace(ROOM, units="m", up="z"))).mean() > 0.99
    with pytest.raises(vibus.InputError, match="give --units m\\."):
        run.predict(replace(ROOM, xyz=Y_UP))


def test_one_training_scan_in_millimetres_is_refused(tmp_path):
    for name, factor in {"a": 1, "b": 1000}.items():
        vibus.write(replace(ROOM, xyz=ROOM.xyz * factor), tmp_path / f"data/{name}.ply")
    with pytest.raises(vibus.InputError, match="b.ply: .* --units mm"):
        vibus.run(tmp_path / "data", tmp_path / "run", **QUICK)


def test_a_varied_training_set_is_not_refused(capsys):
    inputs = Inputs(0.1, [], statures=statures([ROOM]))
    inputs.cloud(replace(ROOM, xyz=ROOM.xyz * 5, name="hall.ply"))
    assert "hall.ply: by its spacing and height" in capsys.readouterr().err


def test_missing_or_rescaled_channels_are_refused(trained):
    with pytest.raises(vibus.InputError, match="has no color"):
        trained.predict(vibus.Scene(ROOM.xyz))
    inputs = Inputs(0.1, ["height"], {"height": [1.0, 0.8]})
    inputs.cloud(replace(ROOM, fields={"height": ROOM.xyz[:, 2]}))
    with pytest.raises(vibus.InputError, match="field 'height' .* other units"):
        inputs.cloud(replace(ROOM, fields={"height": ROOM.xyz[:, 2] * 100}))


@pytest.mark.parametrize("points", [1, 300])
def test_one_point_is_labelled_however_often_it_is_repeated(trained, points):
    scene = vibus.Scene(np.ones((points, 3)), np.full((points, 3), 99))
    assert len(set(trained.predict(scene))) == 1
