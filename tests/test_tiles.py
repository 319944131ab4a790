"""Large scans: tiles for prediction, and pieces for training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vibus
from vibus.geometry.features import group_means
from vibus.geometry.heights import columns, heights
from vibus.geometry.tiles import Tiles, Tiling
from vibus.method.grouping import Votes, chains, find_objects
from vibus.runs.folder import RunFolder
from vibus.runs.models import tiling_of
from vibus.runs.plans import make_plan
from vibus.runs.settings import Settings
from vibus.scenes.rooms import generate_room
from vibus.sparse.unet import Res16UNet
from vibus.training.inference import Segmenter
from vibus.training.inputs import MAX_WIDTH, Inputs, LazyCloud
from vibus.training.objectives import Draw
from vibus.training.tiled import label_tiles

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
extents = st.tuples(*[st.sampled_from([0, 5, 300, 1e6])] * 2, st.just(20))


def floor_of_rooms(across, along):
    places = list(np.ndindex(across, along))
    rooms = [generate_room(seed, spacing=0.18) for seed in range(len(places))]
    xyz = [room.xyz + [7 * x, 7 * y, 0] for room, (x, y) in zip(rooms, places)]
    color, labels = ([getattr(room, name) for room in rooms] for name in ("color", "labels"))
    return vibus.Scene(np.concatenate(xyz), np.concatenate(color), None, np.concatenate(labels))


@given(generators, extents, st.sampled_from([1, 2, 300]), st.sampled_from([20, 1000]))
def test_every_point_has_one_tile_which_holds_all_near_it(rng, extent, count, points):
    xyz, owners = rng.random((count, 3)) ** 2 * extent, np.zeros(count, int)
    tiling = Tiling(points)
    for tile in Tiles(xyz.__getitem__, count, tiling):
        own = tile.rows[tile.is_own]
        owners[own] += 1
        is_near = abs(xyz[:, None, :2] - xyz[own, :2]).max(2).min(1) <= tiling.margin
        assert set(np.flatnonzero(is_near)) <= set(tile.rows) and (np.diff(tile.rows) > 0).all()
        assert np.ptp(xyz[own], axis=0).max() <= tiling.width + 12
    assert (owners == 1).all()


@given(generators)
def test_the_skyline_gives_a_tile_the_heights_of_the_whole_scan(rng):
    xyz = rng.random((3000, 3)) * [500, 300, 40]
    whole = heights(xyz[:, 2], *columns(xyz, 36))
    for tile in Tiles(xyz.__getitem__, len(xyz), Tiling(500, margin=12)):
        part = heights(xyz[tile.rows, 2], *columns(xyz[tile.rows], 36))
        assert np.allclose(part[tile.is_own], whole[tile.rows[tile.is_own]], atol=1e-4)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_tiles_agree_with_the_whole_scan_even_at_seams(trained, recipe):
    scene, inputs = floor_of_rooms(12, 1), trained.manifest.inputs
    torch.manual_seed(0)
    model, settings = trained.segmenter(), trained.settings
    if recipe == "paper":
        model = Segmenter(Res16UNet(inputs.width, "tiny"), classes=7)
        model.final.bias.data.zero_()
        settings = settings.model_copy(update={"network": "tiny"})
    cloud, tiling = LazyCloud(scene, inputs), replace(tiling_of(settings), points=9000)
    whole = model.votes(inputs.cloud(scene)).labels
    agrees, x = label_tiles(model, cloud, tiling).numbers == whole, scene.xyz[:, 0]
    starts = [x[t.rows[t.is_own]].min() for t in Tiles(cloud.positions, len(cloud), tiling)]
    at_seam = abs(x[:, None] - starts[1:]).min(1) < 3 * inputs.voxel_size
    assert len(set(whole)) > 1 and len(starts) > 3 and at_seam.sum() > 500
    assert agrees.mean() >= 0.99 and agrees[at_seam].mean() >= 0.99


def test_tiles_on_several_threads_give_what_one_does(trained):
    cloud, threads = (
        LazyCloud(floor_of_rooms(5, 1), trained.manifest.inputs),
        torch.get_num_threads(),
    )
    model, found = trained.segmenter(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(label_tiles(model, cloud, Tiling(points=4000, margin=12)).confidence)
    finally:
        torch.set_num_threads(threads)
    assert np.allclose(*found, atol=1e-4)


def test_a_shift_by_6000_km_changes_no_label(trained):
    room = generate_room(5, spacing=0.18)
    near = replace(room, xyz=room.xyz.round(3))
    here, there = trained.label(near), trained.label(replace(near, xyz=near.xyz + [6e6, -6e6, 99]))
    assert (here.ids == there.ids).all() and (here.confidence == there.confidence).all()


def test_a_scan_wider_than_a_cloud_can_be_is_labelled(trained):
    """A copy of a room far away, by a whole number of every grid's cells, and a lone outlier."""
    room, size = generate_room(5, spacing=0.18), trained.settings.voxel_size
    far, outlier = room.xyz + [144 * MAX_WIDTH * size, 0, 0], [[9e4, 7e6, 1]]
    scene = vibus.Scene(np.r_[room.xyz, far, outlier], np.r_[room.color, room.color, [[9] * 3]])
    first, second = trained.predict(scene)[:-1].reshape(2, -1)
    assert (first == trained.predict(room)).all() and (second == first).mean() > 0.97


@pytest.mark.parametrize("outlier, way", [([1e12, 0, 0], "wide"), ([0, 0, -1e6], "high")])
def test_a_scan_past_the_limits_is_refused(trained, outlier, way):
    room = generate_room(5, spacing=0.18)
    scene = vibus.Scene(np.r_[room.xyz, [outlier]], np.r_[room.color, [[9] * 3]], name="far.ply")
    with pytest.raises(vibus.InputError, match=f"far.ply: is .* voxels {way}, and the limit is"):
        trained.predict(scene)


def test_a_training_scan_that_is_too_wide_is_refused():
    with pytest.raises(vibus.InputError, match="the limit is 262,144"):
        Inputs(1.0, []).cloud(vibus.Scene(np.eye(3) * [3e5, 1, 1]))


class RodFinder(torch.nn.Linear):
    """Each point votes for the middle of the 100 voxels along x that it is in."""

    def votes(self, cloud):
        xyz = group_means(np.arange(len(cloud))) @ cloud.xyz
        offsets = (50 - (xyz + cloud.origin) % 100) * [1, 0, 0]
        return Votes(xyz, offsets, np.ones((len(xyz), 1)), np.arange(len(xyz)))


def test_objects_are_not_cut_at_seams():
    x = np.random.default_rng(0).permutation(1000)
    cloud = LazyCloud(vibus.Scene(np.c_[x, 0 * x, 0 * x]), Inputs(1.0, []))
    votes = label_tiles(RodFinder(1, 1), cloud, Tiling(points=70), keep_votes=True).votes
    objects = find_objects(votes, np.array([True]), chains)
    assert len(objects) == len(set(zip(objects.of_point, x // 100))) == 10


def job_on(scene, folder, monkeypatch, **settings):
    """The job of a run for which 4,000 points are a large scan."""
    monkeypatch.setattr(Tiling, "points", 2000)
    vibus.write(scene, folder / "data/floor.ply")
    given = Settings(crop_points=1000, **settings)
    return make_plan(folder / "data", RunFolder(folder / "run"), given).job


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_large_scan_trains_on_crops_of_its_pieces(tmp_path, monkeypatch, recipe):
    scene = floor_of_rooms(8, 1)
    job = job_on(scene, tmp_path, monkeypatch, points=6, recipe=recipe)
    model = job.model()
    model.backbone = job.recipe.backbone()
    objective = job.recipe.objective(model)
    assert sum(example.is_click.sum() for example in objective.examples) == 6
    assert objective.scene_count < len(job.recipe.pieces)  # those without a click are not drawn
    assert max(len(example.cloud) for example in objective.examples) < len(scene) / 2
    for piece in range(objective.scene_count):
        loss = objective(objective.prepare([Draw(0, piece, np.random.default_rng(0))]))
        assert 0 < loss.item() < np.inf
    predicted, _ = job.recipe.measure(model, 0)
    assert (predicted == model.votes(job.data.clouds[0]).labels).mean() >= 0.99
