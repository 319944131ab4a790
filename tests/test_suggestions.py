import json
import shutil

import numpy as np
import pytest
from conftest import QUICK
from hypothesis import given
from hypothesis import strategies as st

import vibus
from vibus.cli import main
from vibus.method.coverage import cover


@pytest.fixture
def room(rooms):
    return vibus.read(rooms / "val/room02.ply")


@pytest.fixture
def data(room, tmp_path):
    vibus.write(vibus.Scene(room.xyz + 5e6, room.color), tmp_path / "data/room.ply")
    return tmp_path / "data"


@given(st.integers(0, 2**32 - 1).map(np.random.default_rng), st.integers(1, 30))
def test_each_click_lowers_the_cost_as_much_as_any_could(rng, points):
    x, weights, clicked = rng.normal(size=(points, 3)), rng.random(points), rng.normal(size=(2, 3))

    def cost(*rows):
        centres = np.r_[clicked, x[list(rows)]]
        return ((x[:, None] - centres) ** 2).sum(2).min(1) @ weights

    chosen = cover(x, weights, clicked, 5, rng).tolist()
    assert len(set(chosen)) == min(5, points)
    for done in range(len(chosen)):
        best = min(cost(*chosen[:done], row) for row in range(points))
        assert cost(*chosen[: done + 1]) == pytest.approx(best, abs=1e-9)


def test_suggestions_filled_in_are_clicks_and_are_not_repeated(data, room, tmp_path, capsys):
    assert main(["suggest", str(data), "--count=12", "--json", f"--out={tmp_path / 'todo'}"]) == 0
    first = [found["point"] for found in json.loads(capsys.readouterr().out)]
    assert first == [found["point"] for found in vibus.suggest(data, count=12)]
    header, *rows = (tmp_path / "todo/room.ply.clicks.csv").read_text().splitlines()
    filled = [row + str(label) for row, label in zip(rows, room.labels[first], strict=True)]
    (data / "room.ply.clicks.csv").write_text("\n".join([header, *filled]))

    run = vibus.run(data, tmp_path / "run", **QUICK)
    assert np.load(run.path / "clicks.npz")["point"].tolist() == sorted(first)
    doubted = [found["point"] for found in vibus.suggest(data, run, count=12)]
    assert len({*first, *doubted}) == 24
    uncertainty = run.point_values(0, "uncertainty")["uncertainty"]
    assert uncertainty[doubted].mean() > uncertainty.mean()


def test_a_run_of_the_papers_recipe_can_guide_too(data, rooms, tmp_path):
    run = vibus.run(rooms, tmp_path / "run", **QUICK, recipe="paper", until="finetune")
    assert vibus.suggest(data, run.path, count=5) != vibus.suggest(data, count=5)


def test_a_tiny_scan_gets_all_its_points_and_a_labelled_one_none(rooms, tmp_path):
    vibus.write(vibus.Scene(np.eye(3)), tmp_path / "tiny.ply")
    shutil.copy(rooms / "val/room02.ply", tmp_path)
    found = sorted((s["scan"], s["point"]) for s in vibus.suggest(tmp_path))
    assert found == [("tiny.ply", point) for point in range(3)]


def test_refusals(data, rooms, tmp_path):
    for options, cause in [
        ({"out": data}, "exists already"),
        ({"out": data / "todo"}, "inside the data folder"),
        ({"count": 0}, "from 1 to 1000"),
    ]:
        with pytest.raises(vibus.InputError, match=cause):
            vibus.suggest(data, **options)
    with pytest.raises(vibus.InputError, match="has a label already"):
        vibus.suggest(rooms)
    with pytest.raises(vibus.InputError, match="pick=suggested needs points"):
        vibus.run(rooms, tmp_path / "run", pick="suggested")
    with pytest.raises(vibus.InputError, match="no training scan has a label"):
        vibus.run(data, tmp_path / "run", pick="suggested", points=5)
