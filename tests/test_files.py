from pathlib import Path
from tempfile import TemporaryDirectory

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from plyfile import PlyData

import vibus
from vibus.scenes.files import SUFFIXES
from vibus.scenes.scans import Scan

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
QUAD = """ply
format ascii 1.0
comment made by hand
element vertex 4
property float X
property float Y
property float Z
property float scalar_Label
property list uchar float uv
element face 1
property list uchar int vertex_index
property uchar material
end_header
0 0 0 3 2 0 0
1 0 0 3 2 1 0
1 1 0 nan 2 1 1
0 1 0 5 2 0 1
4 0 1 2 3 7
"""


def random_scene(rng, count, shift=0.0):
    return vibus.Scene(
        rng.uniform(0, 300, (count, 3)) + shift,
        color=rng.integers(1, 256, (count, 3)),
        faces=rng.integers(0, count, (count, 3)),
        labels=rng.integers(0, 256, count),
        instances=rng.integers(-1, 2**20, count),
        fields={"intensity": rng.integers(0, 2**16, count), "height": rng.random(count)},
    )


def write_frame(root, name, color_scale=1):
    """A wall 2 m ahead of a camera that looks along the world's y, red on its left half."""
    for folder in ("depth", "color", "label", "pose", "intrinsic"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    depth = np.full((24, 32), 2000, np.uint16)
    depth[:2] = 0
    is_left = np.tile(np.arange(32 * color_scale) < 16 * color_scale, (24 * color_scale, 1))
    Image.fromarray(depth).save(root / f"depth/{name}.png")
    Image.fromarray(np.where(is_left[..., None], [255, 0, 0], [0, 0, 255]).astype(np.uint8)).save(
        root / f"color/{name}.png"
    )
    Image.fromarray(np.where(is_left, 4, 9).astype(np.uint8)).save(root / f"label/{name}.png")
    for camera, s in {"depth": 1, "color": color_scale}.items():
        intrinsics = [
            [30 * s, 0, 16 * s - 0.5, 0],
            [0, 30 * s, 12 * s - 0.5, 0],
            [0, 0, 1, 0],
            [0, 0, 0, 1],
        ]
        np.savetxt(root / f"intrinsic/intrinsic_{camera}.txt", intrinsics)
    np.savetxt(
        root / f"pose/{name}.txt", [[1, 0, 0, 10], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]]
    )
    return root / f"depth/{name}.png"


WRITABLE = [suffix for suffix, kind in SUFFIXES.items() if kind.write] + [".LAZ", ".NPY"]


@pytest.mark.parametrize("suffix", WRITABLE)
@settings(max_examples=15)
@given(rng=generators, count=st.integers(1, 50), shift=st.sampled_from([0, -1e3, 6.3e6]))
def test_scenes_survive_a_round_trip(rng, count, shift, suffix):
    scene = random_scene(rng, count, shift)
    with TemporaryDirectory() as folder:
        vibus.write(scene, Path(folder, f"scan{suffix}"))
        back = vibus.read(Path(folder, f"scan{suffix}"))
    assert abs(back.xyz - scene.xyz).max() <= (1e-6 if suffix.lower() in (".las", ".laz") else 0)
    assert (back.color == scene.color).all() and (back.labels == scene.labels).all()
    assert (back.instances == scene.instances).all()
    assert all((back.fields[name] == values).all() for name, values in scene.fields.items())
    assert suffix not in (".ply", ".npz") or (back.faces == scene.faces).all()


@given(st.floats(0, 0.97), st.sampled_from([".ply", ".las", ".laz"]))
def test_a_file_cut_short_is_refused_by_name(share, suffix):
    with TemporaryDirectory() as folder:
        path = Path(folder, f"scan{suffix}")
        vibus.write(random_scene(np.random.default_rng(0), 300), path)
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
        with pytest.raises(vibus.InputError, match=f"scan{suffix}"):
            vibus.read(path)


def test_a_text_ply_with_polygons_is_read_and_relabelled(tmp_path):
    (path := tmp_path / "quad.ply").write_text(QUAD)
    scene = vibus.read(path)
    assert scene.labels.tolist() == [3, 3, -1, 5] and scene.faces.tolist() == [[0, 1, 2], [0, 2, 3]]
    Scan(path, path.name).relabel(np.array([1, 2, 300, 4]), tmp_path / "out.ply")
    out = PlyData.read(tmp_path / "out.ply")
    assert out.text and out.comments == ["made by hand"]
    assert out["vertex"]["scalar_Label"].tolist() == [1, 2, 300, 4]
    assert out["vertex"]["original_scalar_Label"][3] == 5 and out["vertex"]["uv"][2].tolist() == [
        1,
        1,
    ]
    assert (
        out["face"]["vertex_index"][0].tolist() == [0, 1, 2, 3] and out["face"]["material"][0] == 7
    )


@pytest.mark.parametrize("point_format", [0, 3, 6, 8])
def test_a_relabelled_las_keeps_everything_else(tmp_path, point_format):
    rng, las = np.random.default_rng(0), laspy.create(point_format=point_format)
    las.vlrs.append(laspy.VLR("survey", 7, record_data=b"notes"))
    las.xyz = rng.random((20, 3))
    las.classification, las.withheld = rng.integers(2, 7, 20), np.arange(20) == 3
    las.intensity, las.point_source_id = rng.integers(0, 999, (2, 20))
    las.write(path := tmp_path / "in.laz")
    scene = vibus.read(path)
    assert scene.color is None and np.flatnonzero(scene.labels == -1).tolist() == [3]
    Scan(path, path.name).relabel(np.arange(20), tmp_path / "out.laz")
    out = laspy.read(tmp_path / "out.laz")
    assert (
        out.header.are_points_compressed and out.vlrs.get_by_id("survey")[0].record_data == b"notes"
    )
    assert list(out.classification) == list(range(20))
    for name in las.point_format.dimension_names:
        assert np.array_equal(
            out["original_classification" if name == "classification" else name], las[name]
        )


@pytest.mark.parametrize("color_scale", [1, 3])
def test_a_frame_lands_where_its_pose_says(tmp_path, color_scale):
    frame = vibus.read(write_frame(tmp_path, "7", color_scale))
    assert len(frame) == 22 * 32 and len(frame.faces) == 2 * 21 * 31
    assert np.allclose(frame.xyz[:, 1], 2) and frame.xyz[0, 2] > frame.xyz[-1, 2]
    is_left = frame.xyz[:, 0] < 10
    assert (frame.labels == np.where(is_left, 4, 9)).all() and (
        frame.color[:, 0] == 255 * is_left
    ).all()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("pose/7.txt", "1 0 0\n", "7.txt.*4×4"),
        ("color/7.png", "not an image", "color/7.png.*an image"),
        ("intrinsic/intrinsic_depth.txt", None, "intrinsic_depth.txt"),
    ],
)
def test_a_broken_frame_names_the_broken_file(tmp_path, file, content, cause):
    path = write_frame(tmp_path, "7")
    (tmp_path / file).unlink() if content is None else (tmp_path / file).write_text(content)
    with pytest.raises(vibus.InputError, match=cause):
        vibus.read(path)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(vibus.InputError, match="cannot hold class id 300"):
        vibus.write(vibus.Scene(np.eye(3), labels=np.array([1, 2, 300])), tmp_path / "a.las")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("intensity", [[0.1, 0.5, 0.9], [-3, 0, 5]])
def test_las_does_not_round_or_wrap_a_field(tmp_path, intensity):
    with pytest.raises(vibus.InputError, match="'intensity' field cannot hold"):
        vibus.write(
            vibus.Scene(np.eye(3), fields={"intensity": np.array(intensity)}), tmp_path / "a.las"
        )
