import shutil
from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import vibus
from vibus.geometry.tiles import Tiling
from vibus.scenes.rooms import generate_room
from vibus.sparse.unet import Res16UNet
from vibus.training.batches import Example, augment, locate_labels, voxelise
from vibus.training.inference import Segmenter
from vibus.training.inputs import Cloud, Inputs, shared_channels
from vibus.training.objectives import Draw, LabelObjective, two_views
from vibus.training.pieces import Pieces
from vibus.training.tables import table_of

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def random_example(rng, extent):
    cloud = Cloud(rng.random((400, 3), np.float32) * extent, rng.random((400, 3), np.float32), True)
    labels = np.where(rng.permutation(400) < 20, rng.integers(0, 4, 400), -1)
    return Example(cloud, labels, labels >= 0)


@given(generators, st.sampled_from([0.1, 3, 200]))
def test_every_click_reaches_the_loss(rng, extent):
    examples = [random_example(rng, extent) for _ in range(3)]
    views = [augment(example, 400, rng) for example in examples]
    batch = voxelise([view.cloud for view in views], jitter=[rng] * 3)
    _, classes = locate_labels(batch.grid, np.concatenate([view.labels for view in views]))
    clicks = np.concatenate([example.labels[example.is_click] for example in examples])
    assert classes.tolist() == clicks.tolist()


@given(generators)
def test_a_crop_always_holds_a_label(rng):
    view = augment(random_example(rng, 200), 5, rng)
    assert len(view.cloud) <= 5 and (view.labels >= 0).any()


@given(generators)
def test_both_views_are_read_at_the_same_points(rng):
    """Each point has a voxel to itself, and its own number as its feature."""
    lattice = np.argwhere(np.ones((12, 12, 9))).astype(np.float32) * 3
    numbers = np.arange(2 * len(lattice), dtype=np.float32).reshape(2, -1, 1)
    (p, rows_p), (q, rows_q) = two_views(
        [Cloud(lattice, part, False) for part in numbers], [rng] * 2
    )
    assert torch.equal(p.features[rows_p], q.features[rows_q]) and not torch.equal(rows_p, rows_q)
    assert len(p.features[rows_p].unique()) == 2 * 1024


def test_only_safe_channels_are_inputs():
    room = generate_room(0, spacing=0.3)
    traps = ["gps_time", "point_source_id", "original_label", "intensity"]
    scene = vibus.Scene(
        room.xyz, room.color, None, room.labels, room.instances, dict.fromkeys(traps, room.labels)
    )
    assert shared_channels([scene]) == ["color", "intensity"]
    assert shared_channels([scene, room]) == ["color"]
    assert Inputs(0.1, []).cloud(scene).features.tolist() == [[1]] * len(room)


def test_a_rare_class_survives_the_thinning_of_dense_labels():
    """One stride for all classes would step over the second cell."""
    xyz = np.indices((300, 1, 1), np.float32).reshape(3, -1).T
    labels = np.where(np.arange(300) == 1, 1, 0).astype(np.int16)
    pieces = Pieces([Cloud(xyz, np.ones((300, 1), np.float32), False)], [300], Tiling())
    table = table_of(pieces, [labels], classes=2, total=100)
    assert np.bincount(table.labels).tolist() == [75, 1] and set(table.thinned(10).labels) == {0, 1}


def test_a_view_with_two_clicks_in_a_cell_keeps_both_in_any_crop():
    cloud = random_example(rng := np.random.default_rng(0), 200).cloud
    labels = np.r_[np.where(np.arange(400) == 7, 2, -1), 3]
    view = augment(Example(cloud, labels, labels >= 0, copied=np.array([7])), 10, rng, share=0.5)
    first, second = view.cloud.xyz[view.is_click]
    assert view.labels[view.is_click].tolist() == [2, 3] and np.allclose(first, second, atol=1e-3)


def test_a_class_without_clicks_is_scored_as_missed(rooms, tmp_path):
    data = shutil.copytree(rooms, tmp_path / "data")
    for path in (data / "train").glob("*.ply"):
        scene = vibus.read(path)
        path.unlink()
        vibus.write(replace(scene, labels=np.where(scene.labels == 3, -1, scene.labels)), path)
    short = {"pretrain_steps": 0, "finetune_steps": 2, "until": "finetune"}
    run = vibus.run(data, tmp_path / "run", points=40, **short)
    (name,) = (name for name, ids in run.manifest.all_classes.ids.items() if ids == [3])
    assert name not in run.classes.names and run.metrics["stages"]["finetune"]["iou"][name] == 0


def test_a_batch_without_any_label_gives_no_loss_and_no_nan():
    example = random_example(np.random.default_rng(0), 20)
    objective = LabelObjective(Segmenter(Res16UNet(3, "micro"), 4), [example])
    batch, voxels, labels, targets = objective.prepare([Draw(0, 0, np.random.default_rng(0))])
    (loss := objective((batch, voxels[:0], labels[:0], targets))).backward()
    assert loss == 0 and all(weight.grad.isfinite().all() for weight in objective.parameters())
