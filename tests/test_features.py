import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vibus.geometry.heights import columns, heights
from vibus.geometry.shapes import patch_shapes
from vibus.method.propagation import grow_clicks, smooth
from vibus.training.cells import cells_of, label_cells
from vibus.training.inputs import MAX_WIDTH, Cloud

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
extents = st.tuples(*[st.sampled_from([0, 0.01, 3, 40])] * 3)


def random_cloud(rng, points, extent, corner=0.4):
    xyz = (rng.random((points, 3)) * extent + corner).astype(np.float32)
    return Cloud(xyz, np.c_[rng.random(points), np.ones(points)].astype(np.float32), False)


@given(generators, extents)
def test_shapes_agree_with_a_singular_value_decomposition(rng, extent):
    xyz = rng.random((16, 3)) * extent @ np.linalg.qr(rng.normal(size=(3, 3))).Q + 1000
    (shape,), (centre,), (normal,) = patch_shapes(xyz, np.arange(16)[None])
    _, sigma, axes = np.linalg.svd((xyz - xyz.mean(0)) / 4)
    assert np.allclose(centre, xyz.mean(0))
    assert np.isclose(np.exp(shape[4]), sigma[2] + 0.02, atol=2e-3)
    if sigma[0] > 0.2:
        assert np.isclose(shape[0], 1 - sigma[1] / sigma[0], atol=0.01)
    if sigma[1] > sigma[2] + 0.05:
        assert abs(normal @ axes[2]) > 0.9999 and normal[2] >= 0


@given(generators, st.sampled_from([0.5, 4, 100]))
def test_heights_agree_with_brute_force(rng, width):
    xyz = rng.uniform(-20, 20, (200, 3))
    near, z = abs(xyz[:, None, :2] // width - xyz[:, :2] // width).max(2) <= 1, xyz[:, 2]
    lowest, highest = np.where(near, z, np.inf).min(1), np.where(near, z, -np.inf).max(1)
    opening = np.where(near, lowest, -np.inf).max(1)
    assert np.allclose(
        heights(z, *columns(xyz, width)), np.c_[z - lowest, z - opening, highest - z]
    )


@given(
    generators, st.sampled_from([1, 2, 17, 500]), extents, st.sampled_from([0.4, MAX_WIDTH - 99])
)
def test_any_cloud_is_described_and_every_click_survives(rng, points, extent, corner):
    cloud = random_cloud(rng, points, extent, corner)
    cells = cells_of(cloud)
    assert np.isfinite(cells.cloud.features).all()
    assert abs(cells.cloud.xyz[cells.of_point] - cloud.xyz).max() <= 0.5
    clicks = rng.integers(-1, 4, points)
    example = label_cells(cells, clicks, np.zeros(len(cells.cloud), np.int16)).on(cells.cloud)
    clicked = example.take(np.flatnonzero(example.is_click))
    kept = {(*xyz, c) for xyz, c in zip(clicked.cloud.xyz, clicked.labels)}
    assert kept == {(*xyz, c) for xyz, c in zip(cells.cloud.xyz[cells.of_point], clicks) if c >= 0}


@given(generators)
def test_the_order_of_the_points_does_not_matter(rng):
    cloud, order = random_cloud(rng, 800, (9, 9, 3)), rng.permutation(800)
    cells, shuffled = cells_of(cloud), cells_of(cloud.take(order))
    assert (shuffled.of_point == cells.of_point[order]).all()
    assert np.isclose(shuffled.cloud.features, cells.cloud.features, atol=1e-3).mean() > 0.999


@given(generators)
def test_neither_growing_nor_smoothing_crosses_a_clear_edge(rng):
    cells = cells_of(random_cloud(rng, 3000, (20, 20, 0)))
    xyz, side = cells.cloud.xyz, (cells.cloud.xyz[:, 0] > 10).astype(np.int16)
    x, labels = side[:, None].astype(np.float32), np.full(len(side), -1, np.int16)
    clicks = rng.choice(np.flatnonzero(abs(xyz[:, 1] - 10) < 5), 4, replace=False)
    labels[clicks] = side[clicks]
    grown = grow_clicks(xyz, x, labels)
    assert (grown >= 0).sum() > 60 and (grown == side)[grown >= 0].all()
    smoothed = smooth(np.eye(2)[side], x, cells.neighbours)
    assert np.allclose(smoothed.sum(1), 1) and (smoothed.argmax(1) == side).all()
