import numpy as np
import pytest
from conftest import ROOT, require
from test_geometry import sheet

import vibus
from vibus.geometry.meshes import can_decimate, simplify
from vibus.method.spectrum import embed, embedding_rows, spectrum_distances
from vibus.runs.embeddings import cached_embedding
from vibus.runs.settings import Settings
from vibus.scenes.rooms import generate_room

SHEET, FACES = sheet(12, 12)
NOISE = np.random.default_rng(0).normal(size=(500, 3))
AWKWARD = {
    "one point": (np.zeros((1, 3)), None),
    "one point repeated": (np.ones((50, 3)), None),
    "a single triangle": (np.eye(3), np.array([[0, 1, 2]])),
    "a line": (np.arange(100.0)[:, None] * [1, 2, 0], None),
    "a perfect plane": (SHEET, FACES),
    "repeated vertices in faces": (SHEET, np.r_[FACES, [[0, 0, 1], [5, 5, 5]], FACES[:9]]),
    "faces of no area": (SHEET, np.r_[FACES, [[0, 1, 2], [3, 4, 5]]]),
    "unreferenced vertices": (np.r_[SHEET, NOISE[:40] + 20], FACES),
    "a cloud with one face": (NOISE, np.array([[0, 1, 2]])),
    "unshared vertices": (SHEET[FACES.ravel()], np.arange(FACES.size).reshape(-1, 3)),
    "a far outlier": (np.r_[NOISE, [[1e5, 0, 0]]], None),
}


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("clicks", ["none", "one", "all"])
def test_every_point_of_an_awkward_scan_gets_a_distance(case, clicks):
    xyz, faces = AWKWARD[case]
    rows = np.arange({"none": 0, "one": 1, "all": len(xyz)}[clicks])
    distance, cluster = spectrum_distances(embed(xyz, faces), rows)
    assert len(distance) == len(cluster) == len(xyz)
    assert ((distance > 0) & (distance < 1)).all()


@pytest.mark.parametrize("meshed", [True, False])
def test_separate_pieces_become_separate_clusters(meshed):
    xyz = np.concatenate([SHEET + [40 * piece, 0, 0] for piece in range(3)])
    faces = np.concatenate([FACES + 144 * piece for piece in range(3)]) if meshed else None
    distance, cluster = spectrum_distances(
        embed(xyz, faces, dimensions=3), np.array([70, 214, 358])
    )
    assert sorted(len(set(piece)) for piece in cluster.reshape(3, -1)) == [1, 1, 1]
    assert len(set(cluster)) == 3 and distance.reshape(3, -1).std(1).min() > 0.01


def test_map_coordinates_change_nothing():
    room = generate_room(0, spacing=0.15)
    xyz = np.round(room.xyz * 1024) / 1024  # so that the shift is exact
    near, far = (
        spectrum_distances(embed(xyz + shift, None), np.arange(0, 2000, 100))[0]
        for shift in (0, 2**22)
    )
    assert np.corrcoef(near, far)[0, 1] > 0.99


def test_landmarks_capture_the_direct_embedding(monkeypatch):
    require(can_decimate(), "the yardstick needs PyMeshLab")
    monkeypatch.syspath_prepend(ROOT / "benchmarks/yardsticks")
    from direct_spectrum import embed as direct

    vertices, faces = sheet(60, 60)
    vertices[:, 2] = 8 * np.sin(vertices[:, 0] / 9) * np.cos(vertices[:, 1] / 13)
    vertices, faces = simplify(vertices, faces, 1200)
    ours, exact = (
        np.linalg.qr(rows).Q for rows in (embedding_rows(vertices, faces), direct(vertices, faces))
    )
    assert ((exact.T @ ours) ** 2).sum() / 50 > 0.95


def test_the_cache_is_shared_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("VIBUS_CACHE", str(tmp_path))
    scene = vibus.Scene(NOISE)
    first = cached_embedding(scene, Settings())
    with monkeypatch.context() as patched:
        patched.setattr("vibus.runs.embeddings.embed", None)
        assert (cached_embedding(scene, Settings(seed=5, points=9)).rows == first.rows).all()
    (entry,) = tmp_path.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:100])
    assert (cached_embedding(scene, Settings()).rows == first.rows).all()
    assert cached_embedding(scene, Settings(spectrum_dimensions=7)).rows.shape[1] == 7
