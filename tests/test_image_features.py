"""Image features, with a tiny random DINOv2 in a local folder. Nothing is downloaded."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import QUICK
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

import vibus
from vibus.geometry.cameras import look_at
from vibus.images import encoder
from vibus.images.encoder import DEFAULT_MODEL, encode, find_model, write_random_model
from vibus.images.photos import UNSEEN, Photos, sightings
from vibus.runs.planning import CPU, choose_settings
from vibus.runs.settings import Settings
from vibus.scenes.cache import cache_folder
from vibus.scenes.frame_writing import write_views
from vibus.scenes.view import Picture, View
from vibus.training.checkpoints import Checkpoint

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def painted_wall(seed):
    """Stripes of two classes that only the photo shows. It sees the wall's left two thirds."""
    rng = np.random.default_rng(seed)
    x, z = (rng.random((3000, 2)) * [6, 2]).T
    camera, phase = look_at([2, -2, 1], [2, 0, 1], 90, 64, 48), rng.random() * 2
    across = (np.arange(64) + 0.5) / 16
    photo = np.where(((across + phase) % 2 < 1)[:, None], [220, 30, 30], [30, 30, 220])
    view = View("0", camera, Picture(camera, np.tile(photo, (48, 1, 1)).astype(np.uint8)))
    labels = 1 + ((x + phase) % 2 < 1)
    return vibus.Scene(np.c_[x, 0 * x, z], labels=labels, views=[view])


def write_wall(seed, path):
    scene = painted_wall(seed)
    vibus.write(replace(scene, views=()), path)
    write_views(scene.views, path.with_name(f"{path.name}.views"))


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walls")
    for seed, name in enumerate(["train/a.ply", "train/b.ply", "val/c.ply"]):
        write_wall(seed, folder / name)
    shutil.rmtree(folder / "train/b.ply.views")
    return folder


SHORT = QUICK | {"points": 100, "pretrain_steps": 0, "finetune_steps": 3, "strategy": "uncertainty"}


@pytest.fixture(scope="module")
def with_photos(walls, model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "walls"
    return vibus.run(walls, out, image_features=model_folder, **SHORT)


def test_a_run_learns_what_only_photos_show_and_labels_what_none_sees(with_photos):
    wall = painted_wall(9)
    is_seen, labels = wall.xyz[:, 0] < 3.9, with_photos.predict(wall)
    assert (labels == wall.labels)[is_seen].mean() > 0.85
    blind = with_photos.predict(replace(wall, views=()))
    assert set(blind) <= {1, 2} and (blind == wall.labels)[is_seen].mean() < 0.75
    assert (labels == blind)[wall.xyz[:, 0] > 5].all()


def test_photos_reach_predicted_files_and_evaluation(with_photos, walls, tmp_path):
    (path,) = vibus.predict(with_photos, walls / "val", tmp_path / "out")
    assert (vibus.read(path).labels == with_photos.predict(vibus.read(walls / "val/c.ply"))).all()
    assert vibus.evaluate(with_photos, walls)["miou"] == with_photos.metrics["miou"] > 55


def expert_of(run):
    return torch.cat([weights.ravel() for weights in run.segmenter().expert.parameters()])


def test_an_interrupted_run_ends_with_the_same_expert(with_photos, walls, tmp_path, monkeypatch):
    options = SHORT | {"image_features": with_photos.settings.image_features}
    save = Checkpoint.save_if_due

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save_if_due", save_and_stop)
        vibus.run(walls, tmp_path / "run", checkpoint_seconds=0, **options)
    resumed = vibus.run(walls, tmp_path / "run", **options)
    assert torch.equal(expert_of(resumed), expert_of(with_photos))


def test_two_workers_fit_the_expert_that_one_does(with_photos, walls, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = SHORT | {"image_features": with_photos.settings.image_features}
    run = vibus.run(walls, tmp_path / "run", gpus=2, until="finetune", **options)
    ours, theirs = (r.segmenter("finetune").expert.state_dict() for r in (run, with_photos))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


def test_only_a_runs_own_photos_are_cached_and_as_grids(with_photos):
    with_photos.predict(painted_wall(10))
    sizes = [path.stat().st_size for path in cache_folder().glob("photos/*/*/patches.bin")]
    assert sizes == [24 * 32 * 16 * 2] * 2


def test_the_default_is_for_real_photos_and_the_default_recipe():
    wall = painted_wall(0)
    rendered = replace(wall, views=[replace(wall.views[0], is_rendered=True)])

    def chosen(scene, **given):
        return choose_settings(Settings(**given), [scene], CPU).image_features

    assert chosen(wall) == DEFAULT_MODEL
    assert chosen(rendered) == chosen(wall, recipe="paper") == "none"
    assert chosen(wall, image_features="none") == "none"


def test_offline_the_message_names_the_remedies(walls, tmp_path):
    with pytest.raises(vibus.InputError, match="could not be downloaded.* HF_HOME .* or none"):
        vibus.run(walls, tmp_path / "run", image_features="nobody/uncached-model", **SHORT)
    assert not (tmp_path / "run").exists()


def test_a_download_is_announced(model_folder, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: f"{model_folder}/{file}")
    assert find_model("nobody/uncached-model").width == 16
    assert "Downloading the image model nobody/uncached-model" in capsys.readouterr().out


def test_image_features_without_photos_are_refused(rooms, model_folder, tmp_path):
    with pytest.raises(vibus.InputError, match="no training scan has a posed photo"):
        vibus.run(rooms, tmp_path / "run", image_features=model_folder, **SHORT)


def test_only_dinov2_in_safetensors_is_loaded(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "custom"}))
    with pytest.raises(vibus.InputError, match="of type custom"):
        find_model(str(folder))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(vibus.InputError, match="model.safetensors: is missing"):
        find_model(str(folder))


def test_a_model_that_has_changed_is_refused(tmp_path):
    model = find_model(write_random_model(tmp_path))
    write_random_model(tmp_path, seed=1)
    with pytest.raises(vibus.InputError, match="no longer the image model"):
        encode(np.zeros((9, 9, 3), np.uint8), model)


def test_patches_are_the_networks_own_in_reading_order(model_folder):
    model, photo = find_model(model_folder), np.random.default_rng(0).integers(0, 256, (96, 128, 3))
    pixels = torch.tensor((photo / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    network = encoder._network(model)
    tokens = network(pixels.permute(2, 0, 1)[None].to(network.device)).last_hidden_state
    grid = tokens[0, 1:].reshape(24, 32, 16).numpy(force=True)
    expected = (grid[5, 20] + grid[4:7, 19:22].mean((0, 1))) / 2
    assert np.allclose(encode(photo.astype(np.uint8), model)[5, 20], expected, atol=5e-3)


@given(generators)
def test_features_are_the_mean_of_bilinear_lookups(rng):
    grids = [rng.normal(size=(*rng.integers(1, 9, 2), 1)) for _ in range(4)]
    views = np.array([rng.permutation([0, 1, 2, 3, UNSEEN, UNSEEN, UNSEEN])[:3] for _ in range(30)])
    places = rng.uniform(-1, 1, (30, 3, 2))

    def lookup(grid, place):
        at = (place[::-1] + 1) / 2 * grid.shape[:2] - 0.5
        return map_coordinates(grid[..., 0], at[:, None], order=1, mode="nearest")[0]

    found = Photos(views, places, grids.__getitem__, 1).features()[:, 0]
    for feature, numbers, own in zip(found, views, places):
        values = [lookup(grids[n], place) for n, place in zip(numbers, own) if n != UNSEEN]
        assert np.isclose(feature, np.mean(values or 0), atol=1e-4)


def test_a_point_keeps_its_three_nearest_views_and_none_that_it_is_hidden_from():
    wall = painted_wall(0).xyz
    cameras = [look_at([3, -far, 1], [3, 0, 1], 120, 64, 48) for far in (6, 3, 7, 5, 4)]
    views, _ = sightings(np.r_[wall, [[3, 2, 1]]], [View("", camera) for camera in cameras])
    assert (np.sort(views[:-1]) == [1, 3, 4]).mean() > 0.99 and (views[-1] == UNSEEN).all()
