"""Posed images in each layout, frames, fusion, rendering and lifting."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import vibus
from vibus.errors import InputError
from vibus.geometry.cameras import back_project, look_at
from vibus.geometry.surfaces import cast_rays
from vibus.geometry.visibility import sight
from vibus.images.lifting import LabelImage, label_images, lift_labels
from vibus.images.rendering import render_dataset
from vibus.images.viewpoints import choose_cameras
from vibus.scenes.alignment import check_views
from vibus.scenes.classes import Classes
from vibus.scenes.datasets import find_dataset, find_training_data
from vibus.scenes.files import write
from vibus.scenes.fusion import fuse_sequence
from vibus.scenes.layouts.miniatures import write_2d3ds, write_s3dis
from vibus.scenes.options import ReadOptions
from vibus.scenes.pictures import read_labels
from vibus.scenes.rgbd import frame
from vibus.scenes.rooms import generate_room
from vibus.scenes.scene import Scene
from vibus.scenes.views import read_views

ROOM = generate_room(1, 0.08)
CAMERAS = choose_cameras(ROOM, 4, np.random.default_rng(0), (160, 120))
CLASSES = Classes({str(id_): [id_] for id_ in range(8)}, listed=True)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, array) if path.suffix == ".txt" else Image.fromarray(array).save(path)


def pictures(camera):
    rows, depth = cast_rays(camera, ROOM.xyz, ROOM.faces)
    labels = np.where(rows < 0, 0, ROOM.labels[rows]).astype(np.uint8)
    return ROOM.color[rows], np.round(depth * 1000).astype(np.uint16), labels


@pytest.fixture
def frames(tmp_path):
    """Colour, depth and labels of three sizes, and a zoom that changes from frame to frame."""
    root = tmp_path / "frames"
    save(root / "intrinsic/intrinsic_depth.txt", CAMERAS[0].resized(96, 72).intrinsics)
    for n, camera in enumerate(CAMERAS):
        zoomed = replace(camera, intrinsics=camera.intrinsics @ np.diag([1 - n / 9, 1 - n / 9, 1]))
        save(root / f"intrinsic/{n}_color.txt", zoomed.intrinsics)
        save(root / f"pose/{n}.txt", camera.pose)
        save(root / f"color/{n}.png", pictures(zoomed)[0])
        save(root / f"depth/{n}.png", pictures(camera.resized(96, 72))[1])
        save(root / f"label/{n}.png", pictures(zoomed.resized(200 + 40 * n, 150 + 30 * n))[2])
    return root


def assert_lifted_right(scene, truth, classes=CLASSES, least=0.15):
    labels = lift_labels(label_images(scene, classes), len(scene))
    assert (labels >= 0).mean() > least and (labels == truth)[labels >= 0].mean() > 0.94


def test_a_folder_of_frames_labels_the_scan_beside_it(frames, tmp_path, capsys):
    write(ROOM, tmp_path / "room.ply")
    save(frames / "pose/2.txt", np.full((4, 4), -np.inf))
    frames.rename(tmp_path / "room.ply.views")
    scene = vibus.read(tmp_path / "room.ply")
    assert len(scene.views) == 3 and not scene.views[0].is_rendered
    assert "skipped 1 of 4" in capsys.readouterr().err
    assert_lifted_right(pickle.loads(pickle.dumps(scene)), ROOM.labels)
    shutil.rmtree(tmp_path / "room.ply.views/depth")
    assert_lifted_right(vibus.read(tmp_path / "room.ply"), ROOM.labels)


def test_depth_images_stay_in_millimetres_for_a_scan_in_feet(frames, tmp_path):
    write(Scene(ROOM.xyz / 0.3048), tmp_path / "room.ply")
    for n, camera in enumerate(CAMERAS):
        save(frames / f"pose/{n}.txt", np.c_[camera.pose[:3, :3], camera.position / 0.3048])
    frames.rename(tmp_path / "room.ply.views")
    assert_lifted_right(vibus.read(tmp_path / "room.ply", units="ft"), ROOM.labels)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("pose/1.txt", CAMERAS[1].pose.T, "1.txt.*transposed"),
        ("pose/1.txt", np.diag([1, -1, 1, 1]), "1.txt.*not a rotation"),
        ("intrinsic/1_color.txt", CAMERAS[1].resized(320, 240).intrinsics, "320×240.*not 160×120"),
        ("intrinsic/1_color.txt", CAMERAS[1].intrinsics.T, "1_color.txt.*fx 0 cx"),
        ("label/1.png", np.zeros((160, 120), np.uint8), "1.png.*turned or cropped"),
        ("label/1.png", pictures(CAMERAS[1])[0], "1.png.*colour image"),
        ("depth/1.png", np.ones((72, 96), np.uint8), "1.png.*16-bit"),
    ],
)
def test_a_bad_file_of_a_view_is_named(frames, file, content, cause):
    save(frames / file, content)
    with pytest.raises(InputError, match=cause):
        [(view.depth(), view.labels()) for view in read_views(frames)]


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "LA"])
def test_label_images_as_paint_programs_save_them(tmp_path, mode):
    image = Image.fromarray(np.array([[0, 3, 200]], np.uint8)).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    if mode.endswith("A"):
        image.putpixel((0, 0), (255,) * (len(mode) - 1) + (0,))
    image.save(tmp_path / "0.png")
    assert read_labels(tmp_path / "0.png").tolist() == [[-1, 3, 200]]


OPENGL = np.diag([1, -1, -1, 1])
WRONG = {
    "inverted .they": np.linalg.inv,
    "have OpenGL axes .negate": lambda pose: pose @ OPENGL,
    "multiply their positions by 0.001": lambda pose: (
        pose * np.c_[np.ones((4, 3)), [1e3] * 3 + [1]]
    ),
    "another coordinate frame": lambda pose: pose + np.c_[np.zeros((4, 3)), [7e5, 6e6, 0, 0]],
}


@pytest.mark.parametrize("has_depth", [True, False])
@pytest.mark.parametrize("cause", WRONG)
def test_wrong_poses_are_diagnosed(frames, cause, has_depth):
    if not has_depth:
        shutil.rmtree(frames / "depth")
    views = read_views(frames)
    check_views(ROOM, views)
    with pytest.raises(InputError, match=cause):
        label_images(ROOM, CLASSES, [v.moved(WRONG[cause](v.camera.pose)) for v in views])


def test_a_wrong_depth_scale_is_diagnosed(frames):
    with pytest.raises(InputError, match="5 times too deep"):
        check_views(ROOM, read_views(frames, depth_scale=200))


def write_colmap(root, model, parameters):
    """The room through a lens, by painting each pixel from a wide pinhole image."""
    lens = pycolmap.Camera(model=model, width=160, height=120, params=parameters)
    v, u = np.indices((120, 160)).reshape(2, -1) + 0.5
    rays = lens.cam_from_img(np.c_[u, v])
    wide, lines = np.array([[200, 0, 250], [0, 200, 200], [0, 0, 1]]), []
    for n, camera in enumerate(CAMERAS):
        photo, _, labels = pictures(replace(camera, intrinsics=wide, width=500, height=400))
        column, row = np.rint(rays * 200 + [250, 200]).astype(int).T
        save(root / f"images/day_one/{n}.png", photo[row, column].reshape(120, 160, 3))
        save(root / f"label/day_one/{n}.png", labels[row, column].reshape(120, 160))
        inverse = np.linalg.inv(camera.pose)
        x, y, z, w = Rotation.from_matrix(inverse[:3, :3]).as_quat()
        lines.append(
            " ".join(map(str, [n + 1, w, x, y, z, *inverse[:3, 3], 1, f"day_one/{n}.png"]))
        )
    (root / "cameras.txt").write_text(" ".join(map(str, [1, model, 160, 120, *parameters])))
    (root / "images.txt").write_text("\n\n".join(lines[:-1]) + "\n\n")
    (root / "points3D.txt").touch()


@pytest.mark.parametrize(
    ("model", "parameters", "binary"),
    [
        ("PINHOLE", [110, 120, 80, 60], False),
        ("OPENCV", [120, 120, 80, 60, -0.2, 0.05, 0, 0], True),
    ],
)
def test_colmap_models(tmp_path, capsys, model, parameters, binary):
    write_colmap(tmp_path, model, parameters)
    if binary:
        (tmp_path / "sparse/0").mkdir(parents=True)
        pycolmap.Reconstruction(tmp_path).write_binary(tmp_path / "sparse/0")
        (tmp_path / "cameras.txt").unlink()
    views = pickle.loads(pickle.dumps(read_views(tmp_path)))
    assert "skipped 1 of 4" in capsys.readouterr().err
    for view in views:
        expected, labels = pictures(view.camera), view.labels()
        assert (labels == expected[2])[labels > 0].mean() > 0.96
        assert np.median(abs(view.photo().astype(int) - expected[0])[labels > 0]) == 0
    assert_lifted_right(replace(ROOM, views=views), ROOM.labels)


def test_a_fisheye_and_a_damaged_model_are_refused(tmp_path):
    write_colmap(tmp_path, "OPENCV_FISHEYE", [150, 150, 80, 60, 0, 0, 0, 0])
    with pytest.raises(InputError, match="OPENCV_FISHEYE.*image_undistorter"):
        read_views(tmp_path)
    (tmp_path / "points3D.txt").unlink()
    with pytest.raises(InputError, match="COLMAP model"):
        read_views(tmp_path)


def test_a_binary_model_with_keypoints_is_read_whole_or_refused(tmp_path):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_cameras_per_rig=2, num_points3D=9)
    model = pycolmap.synthesize_dataset(options)
    model.write_binary(tmp_path)
    images = sorted(model.images.values(), key=lambda image: image.name)
    for image in images:
        save((tmp_path / "label" / image.name).with_suffix(".png"), np.ones((48, 64), np.uint8))
    (tmp_path / "points3D.bin").write_bytes(b"\xff" * 9)
    positions = [view.camera.position for view in read_views(tmp_path)]
    assert np.allclose(positions, [image.projection_center() for image in images])
    for path in (tmp_path / "cameras.bin", tmp_path / "images.bin"):
        whole = path.read_bytes()
        for damaged in (b"", whole[:-1], whole[: len(whole) // 2], b"\xff" * 6 + whole[6:]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=path.name):
                read_views(tmp_path)
        path.write_bytes(whole)


@pytest.mark.parametrize("place", ["s3dis/images", "images"])
def test_s3dis_rooms_get_their_views(tmp_path, place):
    root = write_s3dis(tmp_path / "s3dis")
    write_2d3ds(tmp_path / place)
    dataset = find_dataset(root)
    scenes = [scan.read() for scan in dataset.train + dataset.val]
    assert [len(scene.views) for scene in scenes] == [3, 3, 6]
    in_5b = [view for view in scenes[2].views if "area_5b" in view.name]
    for scene in (scenes[0], replace(scenes[2], views=in_5b)):
        assert_lifted_right(scene, scene.labels, dataset.classes)
    assert not find_dataset(root.rename(tmp_path / "v1.2_Aligned_Version")).val[0].read().views


def test_frames_as_scans_with_lost_poses_or_none(frames):
    (frames / "pose/1.txt").write_text("-inf -inf -inf -inf\n" * 4)
    assert [scan.path.stem for scan in find_training_data(frames).train] == ["0", "2", "3"]
    posed = vibus.read(frames / "depth/0.png")
    shutil.rmtree(frames / "pose")
    assert len(find_training_data(frames).train) == 4
    levelled = vibus.read(frames / "depth/0.png")
    assert np.ptp(levelled.xyz[:, 2] - posed.xyz[:, 2]) < 0.1
    assert levelled.views[0].sight(levelled.xyz).is_visible.all()


def test_a_frame_from_arrays_in_any_units():
    camera = CAMERAS[0]
    color, depth, _ = pictures(camera)
    scene = frame(depth, camera.intrinsics, color, camera.pose)
    assert (
        KDTree(ROOM.xyz).query(scene.xyz)[0].max() < 0.09
        and (scene.color == color[depth > 0]).all()
    )
    metres = np.where(depth > 0, depth / 1000, np.nan)
    same = frame(metres, camera.intrinsics.tolist(), color / 255, camera.pose, depth_scale=1)
    assert np.allclose(same.xyz, scene.xyz) and (same.color == scene.color).all()
    with pytest.raises(InputError, match="depth_scale=1"):
        frame(metres, camera.intrinsics)
    with pytest.raises(InputError, match="no points"):
        frame(0 * depth, camera.intrinsics)


def test_fused_frames_lie_on_the_room_and_keep_their_views(frames, tmp_path):
    scene = vibus.read(fuse_sequence(frames, tmp_path / "room.ply", voxel_size=0.05))
    distance, row = KDTree(ROOM.xyz).query(scene.xyz)
    assert distance.max() < 0.09 and len(scene.views) == 4
    assert (scene.labels == ROOM.labels[row])[scene.labels >= 0].mean() > 0.93
    assert np.median(abs(scene.color.astype(int) - ROOM.color[row])) < 5
    assert_lifted_right(scene, ROOM.labels[row], least=0.5)
    for out, cause in {tmp_path / "room.ply": "exists", frames / "room.ply": "inside"}.items():
        with pytest.raises(InputError, match=cause):
            fuse_sequence(frames, out)


@pytest.mark.parametrize("is_mesh", [True, False])
def test_rendering_keeps_class_zero_merges_ids_and_leaves_out_unlisted_ones(tmp_path, is_mesh):
    data, options = tmp_path / "data", ReadOptions(up="y", units="mm")
    xyz, ids = ROOM.xyz[:, [0, 2, 1]] * [1e3, 1e3, -1e3], np.array([0, 0, 70_000, 3, 4, 5, 6, 7])
    write(Scene(xyz, ROOM.color, ROOM.faces if is_mesh else None, ids[ROOM.labels]), data / "a.ply")
    table = "id,name,instances\n0,floor,no\n70000,wall,no\n5,seat,yes\n4,seat,yes\n6,cabinet,yes\n"
    (data / "classes.csv").write_text(table)
    out = render_dataset(data, tmp_path / "out", views=4, width=160, options=options)
    assert sorted(path.name for path in data.iterdir()) == ["a.ply", "classes.csv"]
    dataset = find_dataset(out, options)
    scene = dataset.train[0].read()
    assert dataset.classes == find_dataset(data).classes
    assert dataset.train[0].path.read_bytes() == (data / "a.ply").read_bytes()
    assert all(view.is_rendered and view.has_photo for view in scene.views)
    assert set(np.unique([view.labels() for view in scene.views])) == {-1, 0, 5, 6, 70_000}
    assert_lifted_right(scene, dataset.classes.to_numbers(scene.labels), dataset.classes)


def board_before_wall():
    """A board of points 10 cm apart, a wall of them 1 cm apart, and a camera's sight of both."""
    board = np.mgrid[-0.5:0.51:0.1, 2:3, -0.5:0.51:0.1].reshape(3, -1).T
    wall = np.mgrid[-2:2:0.01, 4:5, -1.5:1.5:0.01].reshape(3, -1).T
    xyz, camera = np.r_[board, wall], look_at(np.zeros(3), np.array([0, 1, 0]), 50, 320, 240)
    return xyz, camera, sight(camera, xyz)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (7, 7), (2, 3)])
def test_a_stroke_between_points_labels_the_nearest_and_not_what_lies_behind(size):
    xyz, camera, seen = board_before_wall()
    for v, u in np.random.default_rng(0).integers((45, 85), (185, 190), (3, 2)):
        labels = np.full((240, 320), -1)
        labels[v : v + size[0], u : u + size[1]] = 1
        labels[5, 5] = 0
        lifted = lift_labels([LabelImage(camera, seen, labels)], len(xyz))
        hits = camera.to_world(back_project(2.0 * (labels == 1), camera.intrinsics))
        assert (lifted == 0).sum() == 1 and xyz[lifted == 0, 1] == 4
        assert (lifted == 1).any() and KDTree(hits).query(xyz[lifted == 1])[0].max() < 0.075


def test_a_mask_that_spills_over_an_edge_does_not_label_the_wall():
    xyz, camera, seen = board_before_wall()
    labels = np.zeros((240, 320), int)
    labels[33:208, 73:248] = 1  # the board covers rows 34 to 205 and columns 74 to 245
    image = LabelImage(camera, seen, labels)
    lifted = lift_labels([image], len(xyz))
    assert (lifted == (xyz[:, 1] == 2))[lifted >= 0].all() and (lifted == 1).sum() >= 81
    contrary = replace(image, labels=1 - labels)
    assert (lift_labels([image, contrary], len(xyz)) == -1).all()
    assert (lift_labels([image, contrary, image], len(xyz)) == lifted).all()
