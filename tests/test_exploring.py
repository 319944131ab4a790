"""The explorer, the viewer and the report show what the run's files hold."""

import json
import re
import shutil

import numpy as np
import plotly.graph_objects as go
import pytest
from conftest import QUICK, ROOT

import vibus
from vibus.explore.samples import IS_RIGHT, UNKNOWN
from vibus.method.harvesting import STRATEGIES, fit_mixtures, harvest
from vibus.runs.thresholds import apply_thresholds, read_thresholds, thresholds_digest


@pytest.fixture
def run(trained, tmp_path):
    return vibus.open_run(shutil.copytree(trained.path, tmp_path / "run"))


def with_data_at(run, path):
    manifest = json.loads((run.path / "run.json").read_text())
    (run.path / "run.json").write_text(json.dumps(manifest | {"data": str(path)}))
    return vibus.open_run(run.path)


def drawn(view):
    """The rows in each series, once Plotly's own classes have checked the figure."""
    return {series.name: series.customdata for series in go.Figure(view.plot.figure).data}


def test_precision_is_the_harvests_own(run):
    confusion = np.array(run.metrics["stages"]["harvest"]["pseudo_labels"]["confusion"])
    explorer = run.explore()
    for name in explorer.name.options:
        explorer.name.value, number = name, run.manifest.all_classes.find(name)
        verdicts = explorer.fit.sample.verdict[explorer.fit.kept]
        assert (verdicts == IS_RIGHT).sum() == confusion[number, number]
        assert (verdicts != UNKNOWN).sum() == confusion[:, number].sum()


def test_a_saved_threshold_harvests_the_points_that_were_shown(run):
    explorer, wall = run.explore(), run.classes.find("wall")
    explorer.name.value, explorer.keep.value = "wall", 35
    shown = np.concatenate([v for k, v in drawn(explorer.fates.view).items() if "kept" in k])
    assert thresholds_digest(run.path, "joint") == "none"
    explorer.save()
    assert thresholds_digest(run.path, "joint") != "none"

    scenes = [run.point_values(i, "predicted", *STRATEGIES["joint"]) for i in (0, 1)]
    mixtures = apply_thresholds(run, fit_mixtures(lambda: scenes, "joint", 0.7))
    assert np.array_equal(
        np.flatnonzero(harvest(scenes[0], "joint", mixtures) == wall), np.sort(shown)
    )
    explorer.move(None)
    explorer.save()
    assert thresholds_digest(run.path, "joint") == "none"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_class_draws_at_every_extreme(run, strategy):
    explorer = run.explore()
    explorer.strategy.value = strategy
    for name in explorer.name.options:
        explorer.name.value = name
        final = explorer.fit.mixture.history_
        explorer.step.value = 1
        assert explorer.fit.mixture.history_ == pytest.approx(final[:1])
        for share in (0, 1):
            explorer.move(share)
            assert explorer.fit.coverage == 100 * share and go.Figure(explorer.plot.figure).data
    assert explorer.choices.strategy == strategy and "warning" not in explorer.status.value


def test_spectra_are_measured_for_a_run_that_skipped_them(run):
    stored = run.explore().choices.fitted["wall"].sample.x
    run.folder.discard("spectrum")
    assert np.array_equal(run.explore().choices.fitted["wall"].sample.x, stored)


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_mixtures_show_without_the_scans(run, rooms, tmp_path, fate):
    for name in run.manifest.scenes if fate == "changed" else ():
        vibus.write(vibus.Scene(np.eye(3)), tmp_path / "data" / name)
    run = with_data_at(run, tmp_path / "data")
    explorer = run.explore()
    assert "No 3D view" in explorer.fates.problem.value
    assert explorer.fit.precision is None and 0 < explorer.fit.coverage < 100
    assert run.explore(data=rooms).fit.precision is not None
    page = vibus.report(run).read_text(encoding="utf-8")
    assert "Left out" in page and "By joint, in 2 of 2" in page


@pytest.mark.parametrize(
    "text",
    [
        "[",
        '{"keep": 1}',
        '{"keep": {"joint": {"wall": 70}}}',
        '{"keep": {"both": {}}}',
        '{"format": 99}',
    ],
)
def test_damaged_thresholds_are_refused(tmp_path, text):
    (tmp_path / "thresholds.json").write_text(text)
    with pytest.raises(vibus.InputError, match="thresholds.json"):
        read_thresholds(tmp_path)


def test_the_viewer_has_every_layer(run, rooms):
    viewer, scene = vibus.view(rooms, run), vibus.read(rooms / "train/room00.ply")
    paper = {"RGB", "truth", "prediction", "error", "uncertainty", "geodesic distance", "normal"}
    assert paper | {"spectral cluster"} < set(viewer.color_by.options)
    for layer in viewer.color_by.options[::-1]:
        viewer.color_by.value = layer
        series = [s for s in go.Figure(viewer.view.plot.figure).data if s.name != "source"]
        assert sorted(np.concatenate([s.customdata for s in series])) == list(range(len(scene)))
        assert "warning" not in viewer.status.value
    assert series[0].marker.color[7] == f"#{scene.color[7].tobytes().hex()}"
    viewer.color_by.value = "error"
    wrong = np.flatnonzero(run.predict(scene) != scene.labels)
    assert np.array_equal(np.sort(drawn(viewer.view)["wrong"]), wrong)
    viewer.scan.value = 2
    assert "uncertainty" not in viewer.color_by.options and viewer.color_by.value == "error"


@pytest.mark.parametrize("xyz", [np.ones((1, 3)), np.ones((30, 3)), np.eye(3) * [1, 1, 0]])
def test_a_degenerate_scan_opens(xyz, tmp_path):
    vibus.write(vibus.Scene(xyz), tmp_path / "a.ply")
    viewer = vibus.view(tmp_path)
    viewer.color_by.value, viewer.view.cut.value = "normal", 1
    viewer.view.zoom_to(0)
    assert len(drawn(viewer.view)[""]) == len(xyz)


def test_the_report_labels_the_middle_of_a_large_scan(run, rooms):
    from vibus.explore.report import _example
    from vibus.scenes.datasets import find_dataset

    opened = _example(run, find_dataset(rooms), count=500)
    assert len(opened.prediction) == 500
    assert np.array_equal(opened.classes.to_ids(opened.truth), opened.scene.labels)


def test_a_run_without_validation_reports_its_estimate(rooms, tmp_path):
    run = vibus.run(rooms / "train", tmp_path / "run", until="finetune", **QUICK)
    page = (run.path / "report.html").read_text(encoding="utf-8")
    estimate = run.metrics["stages"]["finetune"]["estimate"]
    assert "rough estimate" in page and f">{estimate['miou']:.1f}<" in page
    with pytest.raises(vibus.InputError, match="no uncertainty stage"):
        run.explore()


@pytest.mark.parametrize("stored", ["format-1-default", "format-1-paper"])
def test_a_stored_run_gets_a_report(stored, tmp_path):
    path = shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / "run")
    page, metrics = vibus.report(path).read_text(encoding="utf-8"), vibus.open_run(path).metrics
    final = metrics["stages"]["retrain"]
    counts = [int(n.replace(",", "")) for n in re.findall(r'title="([\d,]+) points"', page)]
    assert counts == np.ravel(final["confusion"]).tolist() and f"mIoU {final['miou']:.1f}" in page
