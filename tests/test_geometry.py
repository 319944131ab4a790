import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import require
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist, pdist

from vibus.geometry.cameras import back_project, pixel_faces, project
from vibus.geometry.geodesics import bridge, geodesic_distances, pieces, shortest_gaps
from vibus.geometry.meshes import can_decimate, clean_faces, simplify
from vibus.geometry.sampling import count_voxels, farthest_points, voxel_centroids
from vibus.geometry.transforms import random_viewpoint

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def sheet(rows, columns):
    return np.c_[np.argwhere(np.ones((rows, columns))), np.zeros(rows * columns)], pixel_faces(
        np.ones((rows, columns))
    )


@given(generators)
def test_a_viewpoint_keeps_distances_and_heights(rng):
    xyz = rng.normal(size=(20, 3))
    view = random_viewpoint(xyz, rng)
    assert np.allclose(pdist(view), pdist(xyz)) and (view[:, 2] == xyz[:, 2]).all()


@given(generators, st.integers(1, 200), st.integers(1, 300))
def test_farthest_points_are_distinct_even_among_duplicates(rng, points, count):
    xyz = rng.integers(0, 3, (points, 3)) + 6e6
    picks = farthest_points(xyz, count, rng)
    assert len(set(picks)) == len(picks) == min(points, count)


@given(generators, st.floats(0.01, 10), st.sampled_from([0, -3e5, 6e6]))
def test_voxels_are_counted_as_by_a_set(rng, size, shift):
    xyz = rng.normal(size=(300, 3)) + shift
    cubes = {tuple(cube) for cube in np.floor((xyz - xyz[0]) / size + 0.5)}
    assert count_voxels(xyz, size) == len(voxel_centroids(xyz, size)[0]) == len(cubes)


@given(generators)
def test_depth_projects_back_to_its_pixels(rng):
    depth = rng.uniform(0.5, 5, (6, 9)) * (rng.random((6, 9)) < 0.8)
    intrinsics = np.array([[rng.uniform(50, 900), 0, 4], [0, rng.uniform(50, 900), 3], [0, 0, 1]])
    xyz = back_project(depth, intrinsics)
    assert np.allclose(project(xyz, intrinsics), np.argwhere(depth > 0)[:, ::-1])
    assert np.allclose(xyz[:, 2], depth[depth > 0])


@given(generators, st.integers(2, 40))
def test_gaps_form_a_minimum_spanning_tree(rng, count):
    xyz = rng.normal(size=(count, 3))
    a, b = shortest_gaps(xyz, np.arange(count)).T
    assert np.isclose(
        np.linalg.norm(xyz[a] - xyz[b], axis=1).sum(), minimum_spanning_tree(cdist(xyz, xyz)).sum()
    )


@given(generators, st.integers(4, 60), st.integers(0, 80))
def test_any_triangle_soup_is_bridged_and_has_finite_distances(rng, count, triangles):
    vertices, faces = rng.normal(size=(count, 3)), rng.integers(0, count, (triangles, 3))
    assert pieces(vertices, bridge(vertices, clean_faces(faces))).max() == 0
    distances = geodesic_distances(vertices, faces, [0, count - 1])
    assert np.isfinite(distances).all() and distances.max() > 0


def test_geodesics_cross_a_non_manifold_edge():
    """Three sheets share one edge. Any two unfold into a plane."""
    flat, faces = sheet(21, 21)
    pages = [flat @ [[np.cos(a), 0, np.sin(a)], [0, 1, 0], [0, 0, 0]] for a in (0, 0.5, 2)]
    vertices, merged = np.unique(np.concatenate(pages).round(9) + 0, axis=0, return_inverse=True)
    faces = merged[np.concatenate([faces + 441 * page for page in range(3)])]
    source = 10 * 21 + 10
    distances = geodesic_distances(vertices, faces, [merged[source]])[0][merged[441:882]]
    assert np.allclose(distances, np.hypot(flat[:, 0] + 10, flat[:, 1] - 10), rtol=0.08)


def test_heat_reaches_the_end_of_a_long_strip():
    vertices, faces = sheet(800, 2)
    assert np.allclose(
        geodesic_distances(vertices, faces, [0])[0], vertices[:, 0], atol=5, rtol=0.1
    )


def test_decimation_keeps_a_crease():
    require(can_decimate(), "PyMeshLab needs libGL and libOpenGL")
    vertices, faces = sheet(41, 41)
    vertices[:, 2] = abs(vertices[:, 0] - 20)
    simple, triangles = simplify(vertices, faces, 840)
    centres = simple[triangles].mean(1)
    assert len(simple) < 1000 and abs(centres[:, 2] - abs(centres[:, 0] - 20)).max() < 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="hides Linux libraries")
@pytest.mark.parametrize("library", ["libGL.so.1", "libOpenGL.so.0"])
def test_meshes_are_simplified_on_a_server_without_opengl(tmp_path, library):
    (tmp_path / library).touch()  # found first, and fails to load
    code = """
from vibus.geometry.meshes import can_decimate, simplify
from vibus.scenes.rooms import generate_room
room = generate_room(0, 0.1)
vertices, faces = simplify(room.xyz, room.faces, 1000)
assert not can_decimate() and 900 < len(vertices) < 1100 and len(faces) > 1000
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
