"""Learning from label images: GPFN, and the default recipe on lifted labels."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import QUICK, through_papermill
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_resuming import kill_in
from test_runs import rewrite

import vibus
from vibus.cli import main
from vibus.images.fusion import class_losses, fuse
from vibus.runs.settings import GPFN_PARTS
from vibus.scenes.layouts.miniatures import write_2d3ds, write_s3dis

SHORT = {"recipe": "gpfn", "finetune_steps": 4, "crop_points": 400}


def weights(run):
    return [path.read_bytes() for path in sorted(run.path.glob("*/weights.safetensors"))]


def losses(run):
    return json.loads((run.path / "finetune/stage.json").read_text())["losses"]


@pytest.fixture(scope="module")
def rendered(rooms, tmp_path_factory):
    return vibus.render(rooms, tmp_path_factory.mktemp("images") / "rooms", views=3, width=96)


@pytest.fixture(scope="module")
def gpfn(rendered, tmp_path_factory):
    return vibus.run(rendered, tmp_path_factory.mktemp("gpfn") / "run", **SHORT)


@pytest.fixture
def data(rendered, tmp_path):
    return shutil.copytree(rendered, tmp_path / "data")


def test_all_three_doors_give_the_same_run(rendered, gpfn, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT.items()]
    assert main(["run", str(rendered), "--out", str(tmp_path / "cli"), *flags]) == 0
    through_papermill(tmp_path, data=str(rendered), out=str(tmp_path / "papermill"), **SHORT)
    for door in ("cli", "papermill"):
        assert weights(vibus.open_run(tmp_path / door)) == weights(gpfn)


@pytest.mark.parametrize("options", [SHORT, QUICK | {"labels": "images"}], ids=["gpfn", "default"])
def test_no_3d_label_reaches_training(rendered, data, tmp_path, options):
    for scan in data.glob("*/*.ply"):
        scene = vibus.read(scan)
        rewrite(scan, labels=np.random.default_rng(0).permutation(scene.labels))
    position = ",".join(map(str, vibus.read(data / "train/room00.ply").xyz[0]))
    (data / "train/room00.ply.clicks.csv").write_text(f"x,y,z,class\n{position},sofa\n")
    shutil.rmtree(data / "val/room02.ply.views")
    runs = [vibus.run(d, tmp_path / f"run{n}", **options) for n, d in enumerate([rendered, data])]
    assert weights(runs[0]) == weights(runs[1])


def test_a_changed_label_image_changes_the_model(data, gpfn, tmp_path):
    for path in data.glob("train/*.views/label/*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)
    out = shutil.copytree(gpfn.path, tmp_path / "run")
    with pytest.raises(vibus.InputError, match="--update"):
        vibus.run(data, out, **SHORT)
    assert weights(vibus.run(data, out, update=True, **SHORT))[0] != weights(gpfn)[0]


def test_scans_with_only_images_train_and_score(data, gpfn, tmp_path):
    (data / "classes.csv").unlink()
    for scan in data.glob("*/*.ply"):
        rewrite(scan, labels=None)
    run = vibus.run(data, tmp_path / "run", **SHORT)
    assert losses(run) == losses(gpfn)
    assert vibus.info(data / "train")["labelled"] == run.metrics["protocol"]["clicks"] > 0
    assert vibus.evaluate(run, data)["miou"] == run.metrics["miou"] > 0


@pytest.mark.parametrize(
    "change",
    [*({"without": part} for part in GPFN_PARTS), {"labels": "points"}, {"view_share": "1/3"}],
    ids=str,
)
def test_each_ablation_changes_the_run(rendered, gpfn, tmp_path, change):
    run = vibus.run(rendered, tmp_path / "run", **SHORT | change)
    assert losses(run) != losses(gpfn)
    has_branch = change.get("without") != "visibility" and "labels" not in change
    assert ("visibility" in run.metrics["stages"]["finetune"]) == has_branch


def test_a_killed_run_ends_the_same(rendered, gpfn, tmp_path):
    kill_in("finetune", rendered, tmp_path / "run", SHORT | {"checkpoint_seconds": 0})
    assert weights(vibus.run(rendered, tmp_path / "run", **SHORT)) == weights(gpfn)


def test_two_workers_do_what_one_does(rendered, gpfn, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = vibus.run(rendered, tmp_path / "run", gpus=2, **SHORT)
    np.testing.assert_allclose(losses(run), losses(gpfn), rtol=1e-2)
    counts = (r.metrics["stages"]["finetune"]["visibility"]["confusion"] for r in (run, gpfn))
    assert np.array_equal(*(np.sum(confusion, 1) for confusion in counts))


def test_prediction_needs_no_camera(rooms, rendered, gpfn):
    with_views, without = (vibus.read(folder / "val/room02.ply") for folder in (rendered, rooms))
    assert with_views.views and not without.views
    assert np.array_equal(gpfn.predict(with_views), gpfn.predict(without))


def test_scans_without_images_are_refused_with_a_remedy(rooms, tmp_path):
    with pytest.raises(vibus.InputError, match="no training scan has a label image.*vibus render"):
        vibus.run(rooms, tmp_path / "run", **SHORT)


def test_a_dry_run_times_the_training(rendered, tmp_path, capsys):
    assert vibus.run(rendered, tmp_path / "run", dry_run=True, **SHORT) is None
    assert "finetune" in capsys.readouterr().out.split("expected seconds")[1]


@given(st.integers(0, 2**32), st.integers(1, 5000), st.floats(0.01, 100))
def test_fusion_stays_finite_and_its_gradient_is_the_pixels(seed, points, sharpness):
    torch.manual_seed(seed)
    logits, weight = (torch.randn(points, 5) * sharpness).requires_grad_(), torch.rand(points)
    fused = fuse(logits, torch.zeros(points, dtype=torch.long), weight)
    loss = class_losses(fused, torch.tensor([seed % 5])).sum()
    of_points, of_pixel = torch.autograd.grad(loss, [logits, fused])
    assert loss.isfinite() and loss >= 0 and of_pixel.abs().max() <= 5
    assert torch.allclose(of_points, weight[:, None] * of_pixel)


def test_the_slides_preset_runs_on_2d3ds_as_downloaded(tmp_path):
    data = write_s3dis(tmp_path / "s3dis")
    write_2d3ds(tmp_path / "2d3ds")
    run = vibus.run(data, tmp_path / "run", preset="s3dis-views", finetune_steps=2, batch_size=2)
    assert (run.settings.recipe, run.settings.labels) == ("gpfn", "images")
    result = run.metrics["stages"]["finetune"]
    area_5 = sum(len(path.read_text().splitlines()) for path in data.glob("Area_5/*/*/*.txt"))
    assert np.sum(result["confusion"]) == pytest.approx(area_5, abs=3)  # less any damaged rows
    assert np.sum(result["visibility"]["confusion"]) > 0


def test_a_label_image_named_as_colmap_has_it_is_pointed_out(data):
    path = data / "train/room00.ply.views/label/0.png"
    path.rename(path.with_name("0.jpg.png"))
    with pytest.raises(vibus.InputError, match=r"0\.jpg\.png: matches no frame. Rename it 0\.png"):
        vibus.info(data)
