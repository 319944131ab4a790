"""Visibility and rendering, against rays cast at boxes and against a real depth camera."""

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import vibus
from vibus.geometry.cameras import Camera, back_project, look_at
from vibus.geometry.levelling import find_up
from vibus.geometry.surfaces import cast_rays, cloud_surface
from vibus.geometry.visibility import in_view, sight
from vibus.scenes.alignment import check_views
from vibus.scenes.views import read_views

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
LOW, HIGH = np.array([-0.6, -0.5, 0]), np.array([0.6, 0.5, 1.2])


def box_on_floor(density, rng):
    floor = rng.uniform((-3, -3, 0), (3, 3, 0), (int(36 * density), 3))
    box = rng.uniform(LOW, HIGH, (int(8 * density), 3))
    axis = rng.integers(3, size=len(box))
    box[np.arange(len(box)), axis] = np.array([LOW, HIGH])[rng.integers(2, size=len(box)), axis]
    return np.r_[floor, box]


def entry(eye, rays, grown=0.0):
    """How far along each ray it enters the box, by the slab method, or infinity."""
    ends = (np.array([LOW - grown, HIGH + grown])[:, None] - eye) / rays
    near, far = ends.min(0).max(1), ends.max(0).min(1)
    return np.where(near < far, near, np.inf)


def orbiting(rng, width=160):
    heading = rng.uniform(0, 2 * np.pi)
    eye = np.array([4 * np.cos(heading), 4 * np.sin(heading), rng.uniform(0.2, 4)])
    return look_at(eye, HIGH * [0, 0, 0.5], rng.uniform(40, 80), width, width * 3 // 4)


@settings(max_examples=20)
@given(rngs, st.sampled_from([400, 2000, 10_000]), st.sampled_from([1e-3, 1, 50]))
def test_the_z_buffer_agrees_with_rays_at_any_density_scale_and_place(rng, density, scale):
    xyz, camera = box_on_floor(density, rng), orbiting(rng, rng.choice([32, 4000]))
    far_away, pose = np.array([7e5, 6.3e6, 40]), camera.pose.copy()
    pose[:3, 3] = camera.position * scale + far_away
    seen = sight(
        Camera(camera.intrinsics, pose, camera.width, camera.height), xyz * scale + far_away
    )
    rays, blur = xyz[seen.rows] - camera.position, max(2 * density**-0.5, 0.06)
    is_well_hidden = entry(camera.position, rays, -blur) < 1 - 2 * blur / 4
    is_clear = entry(camera.position, rays, blur) > 1
    is_facing = abs(entry(camera.position, rays) - 1) < 1e-9
    assert seen.is_visible[is_well_hidden].mean() < 0.02
    assert seen.is_visible[is_clear].mean() > 0.999
    assert seen.is_visible[is_facing].mean() > 0.98


@settings(max_examples=10)
@given(rngs, st.floats(0.5, 20))
def test_a_plane_never_hides_itself_however_it_is_seen(rng, degrees):
    xyz = rng.uniform((-5, 0, 0), (5, 20, 0), (20_000, 3))
    eye = np.array([0, 0, 10 * np.tan(np.radians(degrees))])
    camera = look_at(eye, np.array([0, 10, 0]), 60, 320, 240)
    camera.pose[:3, :3] @= Rotation.from_euler("z", rng.uniform(0, 360), degrees=True).as_matrix()
    assert sight(camera, xyz).is_visible.all()
    down = -(back_project(np.ones((240, 320)), camera.intrinsics) @ camera.pose[2, :3])
    depth = np.where(down > 0, eye[2] / down, 0).reshape(240, 320)
    assert sight(camera, xyz, depth).is_visible.mean() > 0.9


@given(rngs)
def test_points_fall_in_the_pixels_they_came_from(rng):
    camera, depth = orbiting(rng, 16), rng.uniform(1, 9, (12, 16))
    xyz = camera.to_world(back_project(depth, camera.intrinsics))
    seen = in_view(camera, np.r_[xyz, 2 * camera.position - xyz])
    assert seen.rows.tolist() == seen.pixels(camera).tolist() == list(range(192))
    assert np.allclose(seen.depth, depth.ravel())
    v, u = np.divmod(seen.rows, 16)
    assert (seen.pixels(camera.resized(8, 6)) == v // 2 * 8 + u // 2).all()


@pytest.mark.parametrize("xyz", [[[0, 0, -1]], [[0, 0, 1]], [[0, 0, 1]] * 9, [[0, 0, 0]]])
def test_a_view_of_next_to_nothing(xyz):
    camera = Camera(np.array([[9, 0, 4], [0, 9, 4], [0, 0, 1]]), np.eye(4), 9, 9)
    seen, is_ahead = sight(camera, np.array(xyz)), xyz[0][2] > 0
    assert seen.is_visible.sum() == len(xyz) * is_ahead
    assert (cloud_surface(seen).rows[4, 4] >= 0) == is_ahead


def test_depth_hides_what_the_cloud_cannot_and_leaves_its_holes_to_the_z_buffer():
    camera = Camera(np.array([[9, 0, 4], [0, 9, 4], [0, 0, 1]]), np.eye(4), 9, 9)
    depth = np.full((9, 9), 2.0)
    depth[:, :3] = 0
    xyz = np.array([[0, 0, 2.02], [0, 0, 2.2], [0, 0, 1.5], [-2, 0, 5]])
    assert sight(camera, xyz, depth).is_visible.tolist() == [True, False, False, True]


@settings(max_examples=10)
@given(rngs)
def test_a_mesh_is_drawn_where_rays_meet_it_even_when_it_reaches_behind_the_camera(rng):
    box = np.where(np.indices((2, 2, 2)).reshape(3, -1).T, HIGH, LOW)
    xyz = np.r_[box, [[-1e5, -1e5, 0], [1e5, -1e5, 0], [0, 1e5, 0]]]
    camera = orbiting(rng, 64)
    rows, depth = cast_rays(camera, xyz, np.r_[ConvexHull(box).simplices, [[8, 9, 10], [1, 1, 2]]])
    rays = back_project(np.ones((48, 64)), camera.intrinsics) @ camera.pose[:3, :3].T
    floor = np.where(rays[:, 2] < 0, -camera.position[2] / rays[:, 2], np.inf)
    expected = np.minimum(floor, entry(camera.position, rays))
    assert np.allclose(depth.ravel()[expected < 1e3], expected[expected < 1e3])
    assert (rows.ravel()[np.isinf(expected)] == -1).all() and (
        rows.ravel()[expected < floor] < 8
    ).all()


@settings(max_examples=15)
@given(rngs)
def test_a_tilted_frame_of_a_box_is_levelled(rng):
    camera = orbiting(rng)
    camera.pose[:3, :3] @= Rotation.from_euler("z", rng.uniform(-15, 15), degrees=True).as_matrix()
    rays = back_project(np.ones((120, 160)), camera.intrinsics) @ camera.pose[:3, :3].T
    floor = np.where(rays[:, 2] < 0, -camera.position[2] / rays[:, 2], np.inf)
    depth = np.minimum(floor, entry(camera.position, rays)).reshape(120, 160)
    depth = np.where(depth < 8, depth + rng.normal(0, 0.002, depth.shape), 0)
    assert find_up(depth, camera.intrinsics) @ camera.pose[2, :3] > np.cos(np.radians(1))


def test_the_kitchen_projects_onto_its_measured_depth():
    data = ROOT.parent / "shared/data"
    if not (data / "kitchen-frames").exists():
        pytest.skip("needs ../shared")
    mesh, views = vibus.read(data / "meshes/kitchen.ply"), read_views(data / "kitchen-frames")
    assert len(views) == 10
    check_views(mesh, views)
    for view in views:
        seen, measured = sight(view.camera, mesh.xyz), view.depth()
        at_points = measured.ravel()[seen.pixels(view.camera)]
        error = (seen.depth - at_points)[at_points > 0]
        is_visible = seen.is_visible[at_points > 0]
        assert np.median(abs(error[is_visible])) < 0.025
        assert is_visible[abs(error) < 0.02].mean() > 0.9  # gaps between chair slats close
        assert is_visible[error > 0.3].mean() < 0.25
        drawn = cast_rays(view.camera, mesh.xyz, mesh.faces)[1]
        assert np.median(abs(drawn - measured)[drawn * measured > 0]) < 0.025
