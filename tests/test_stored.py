"""Runs that a released version stored must keep opening.

Each folder in stored/ is a real run's JSON files. To keep it small, its weights are replaced by
their names and shapes, and filled in here.
"""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT
from safetensors.numpy import save_file

import vibus
from vibus.training.cells import cells_of
from vibus.training.inputs import Inputs


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name
)
def test_a_stored_run_opens_and_predicts(stored, tmp_path):
    path = shutil.copytree(stored, tmp_path / "run")
    shapes = json.loads((path / "retrain/shapes.json").read_text())
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    weights["final.bias"][1] = 1
    save_file(weights, path / "retrain/weights.safetensors")

    run = vibus.open_run(path)
    fields = dict.fromkeys(["intensity", "return_number", "number_of_returns"], np.ones(3, int))
    assert run.predict(vibus.Scene(np.eye(3), fields=fields)).tolist() == [5, 5, 5]
    assert run.classes.ids["vegetation"] == [5, 4, 3] and run.settings.points == 200
    assert run.metrics["miou"] == run.metrics["stages"]["retrain"]["miou"]
    ground = run.mixtures["ground"]
    measures = np.array([[1e-12, 0.05], [1.2, 0.95]])[:, : len(ground.families)]
    assert ground.keeps(measures).tolist() == [True, False]


def feature_means():
    rng = np.random.default_rng(0)
    scene = vibus.Scene(rng.random((4000, 3)) ** [1, 1, 6] * 40, rng.integers(0, 256, (4000, 3)))
    return cells_of(Inputs(1.0, ["color"]).cloud(scene)).cloud.features.mean(0, float)


def test_features_still_mean_what_stored_weights_were_trained_on():
    stored = json.loads((ROOT / "tests/stored/format-1-default/feature_means.json").read_text())
    assert np.allclose(feature_means(), stored, atol=2e-3)
