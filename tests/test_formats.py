"""Every format reads as its writer meant it, and a prediction loses nothing."""

import struct
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pye57
import pytest
from conftest import ROOT
from format_samples import (
    COLOR,
    COUNT,
    LABELS,
    QUADS,
    SAMPLES,
    WITHOUT_LABELS,
    XYZ,
    las_data,
    write_sample,
)
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from plyfile import PlyData, PlyElement
from pye57 import libe57
from pypcd4 import PointCloud

import vibus
from vibus.runs.info import describe_data
from vibus.scenes.options import ReadOptions
from vibus.scenes.scans import Scan

IDS, CONFIDENCE = np.arange(COUNT) % 9 + 1, np.linspace(0, 1, COUNT)
SURVEY_FOOT = 1200 / 3937


def relabelled(path, ids=IDS, instances=None, **options):
    out = path.with_name(f"labelled-{path.name}")
    scan = Scan(path, path.name, options=ReadOptions(**options))
    scan.relabel(ids, out, instances, CONFIDENCE[: len(ids)])
    return out


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_holds_the_same_cloud(tmp_path, name):
    scene = vibus.read(write_sample(tmp_path, name))
    assert np.allclose(scene.xyz, XYZ, 0, 1e-5) and (scene.color == COLOR).all()
    assert scene.labels is None if name in WITHOUT_LABELS else (scene.labels == LABELS).all()
    if name.endswith((".ply", ".obj")):
        assert (scene.faces == QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)).all()


@pytest.mark.parametrize("name", SAMPLES)
def test_labelling_twice_loses_nothing(tmp_path, name):
    before = vibus.read(path := write_sample(tmp_path, name))
    after = vibus.read(relabelled(relabelled(path, IDS, IDS - 2), IDS[::-1], IDS))
    for part in ("xyz", "color", "faces", "units"):
        assert np.array_equal(getattr(after, part), getattr(before, part))
    assert all((after.fields[field] == values).all() for field, values in before.fields.items())
    assert (after.labels == IDS[::-1]).all() and (after.instances == IDS).all()
    assert np.allclose(after.fields["confidence"], CONFIDENCE, 0, 0.0021)
    originals = [x.tolist() for field, x in after.fields.items() if field.startswith("original_")]
    assert IDS.tolist() in originals and (IDS - 2).tolist() in originals
    assert name in WITHOUT_LABELS or LABELS.tolist() in originals


def test_damaged_copies_never_hang_crash_or_exhaust_memory(tmp_path):
    command = [sys.executable, Path(__file__).with_name("damage.py"), tmp_path, "60"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[-1]) < 1e6  # kilobytes


def at(offset, layout, value):
    patch = struct.pack(layout, value)
    return lambda data: data[:offset] + patch + data[offset + len(patch) :]


def chunk_count(data):
    (table,) = struct.unpack_from("<q", data, struct.unpack_from("<I", data, 96)[0])
    return at(table + 4, "<I", 2**32 - 1)(data)


def layer_size(data):
    return at(struct.unpack_from("<I", data, 96)[0] + 8 + 36 + 4, "<I", 2**32 - 1)(data)


ABSURD = {
    "LAS points": ("a.las", at(107, "<I", 2**32 - 1), "promises 4,294,967,295 points"),
    "LAS records": ("a.las", at(100, "<I", 2**32 - 1), "its header"),
    "LAZ points": ("new.laz", at(247, "<Q", 2**60), "promises"),
    "LAZ later records": ("new.laz", at(243, "<I", 2**32 - 1), "records after its points"),
    "LAZ chunks": ("old.laz", chunk_count, "its number of chunks"),
    "LAZ layer": ("new.laz", layer_size, "a chunk"),
    "PLY faces": ("little.ply", lambda d: d.replace(b"face 8", b"face 8000000000"), "promises"),
    "PCD points": ("binary.pcd", lambda d: d.replace(b"S 60", b"S 60000000000"), "promises"),
    "PCD values": ("text.pcd", lambda d: d.replace(b"2 1\nW", b"2000000000 1\nW"), "promises"),
    "LZF": ("compressed.pcd", lambda d: at(d.find(b"ssed\n") + 9, "<I", 2**31)(d), "sizes"),
    "PTS points": ("a.pts", lambda d: b"1000" + d, "promises 100,060 points"),
    "NumPy rows": ("table.npy", lambda d: d.replace(b"(60, 6), }   ", b"(60000, 6), }"), "size"),
}


@pytest.mark.parametrize("case", ABSURD)
def test_an_absurd_count_is_refused(tmp_path, case):
    name, change, cause = ABSURD[case]
    path = write_sample(tmp_path, name)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(vibus.InputError, match=f"{name}.*{cause}"):
        vibus.read(path)


@pytest.mark.parametrize("name", SAMPLES)
def test_empty_and_truncated_files_are_refused(tmp_path, name):
    data = (path := write_sample(tmp_path, name)).read_bytes()
    has_no_count = name in ("a.obj", "a.xyz", "spreadsheet.csv")
    for size in [0] if has_no_count else [0, 20, len(data) // 2, len(data) * 9 // 10]:
        path.write_bytes(data[:size])
        with pytest.raises(vibus.InputError, match=name):
            vibus.read(path)


def test_a_copc_file_keeps_its_octree(tmp_path):
    with laspy.CopcReader.open(relabelled(write_sample(tmp_path, "a.copc.laz"))) as reader:
        child = reader.query(level=1)
    assert np.allclose(child.x, XYZ[30:, 0]) and (child.classification == IDS[30:]).all()


def test_a_las_of_many_pieces_keeps_its_order_and_records(tmp_path, monkeypatch):
    monkeypatch.setattr("vibus.scenes.formats.las._PIECE_BYTES", 7 * 36)
    out = laspy.read(relabelled(path := write_sample(tmp_path, "new.laz")))
    assert np.allclose(vibus.read(path).xyz, XYZ) and np.allclose(out.xyz, XYZ)
    assert (out.classification == IDS).all() and out.evlrs[0].record_data == b"notes"
    assert out.header.parse_crs().to_epsg() == 2154


def test_a_pcd_keeps_its_shape_and_its_fields_of_several_values(tmp_path):
    out = PointCloud.from_path(relabelled(write_sample(tmp_path, "compressed.pcd")))
    assert (out.metadata.width, out.metadata.height) == (30, 2)
    assert (out.pc_data["pair__0001"] == 2 * np.arange(COUNT) + 1).all()


def write_spherical_e57(path):
    """Scaled ranges along x, y and nowhere, 16-bit colour, and a photograph."""
    with pye57.E57(str(path), "w") as e57:
        file, prototype = e57.image_file, libe57.StructureNode(e57.image_file)
        prototype.set("sphericalRange", libe57.ScaledIntegerNode(file, 0, 0, 10**6, 0.001))
        columns = {"sphericalRange": [2.5, 0, 4], "sphericalInvalidState": [0, 2, 0]}
        columns |= {"sphericalAzimuth": [0, 0, np.pi / 2], "sphericalElevation": [0, 0, 0]}
        columns |= dict.fromkeys(["colorRed", "colorGreen", "colorBlue"], [65535, 0, 256])
        arrays = {name: np.array(values, float) for name, values in columns.items()}
        buffers = libe57.VectorSourceDestBuffer()
        for name, values in arrays.items():
            if name in ("sphericalAzimuth", "sphericalElevation"):
                prototype.set(name, libe57.FloatNode(file))
            elif name != "sphericalRange":
                prototype.set(name, libe57.IntegerNode(file, 0, 0, 65535))
            buffers.append(libe57.SourceDestBuffer(file, name, values, 3, True, True))
        points = libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True))
        e57.data3d.append(station := libe57.StructureNode(file))
        station.set("points", points)
        (writer := points.writer(buffers)).write(3)
        writer.close()
        e57.root["images2D"].append(image := libe57.StructureNode(file))
        image.set("jpegImage", blob := libe57.BlobNode(file, 5))
        blob.write(np.frombuffer(b"photo", np.uint8).copy(), 0, 5)


def test_a_spherical_e57_with_a_lost_ray_and_a_photograph(tmp_path):
    write_spherical_e57(path := tmp_path / "a.e57")
    scene = vibus.read(path)
    assert np.allclose(scene.xyz, [[2.5, 0, 0], [0, 4, 0]]) and list(scene.color[:, 0]) == [255, 1]
    out = relabelled(path, scene.in_file_order(np.array([7, 8])))
    assert (vibus.read(out).xyz == scene.xyz).all() and vibus.read(out).labels.tolist() == [7, 8]
    with pye57.E57(str(out)) as e57:
        assert bytes(e57.root["images2D"][0]["jpegImage"].read_buffer()) == b"photo"


def test_faces_follow_their_vertices_past_one_without_a_position(tmp_path):
    obj = "v nan nan nan\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\nf 2 3 4\n"
    assert vibus.read(saved(tmp_path, "a.obj", obj)).faces.tolist() == [[0, 1, 2]]


def test_labels_beside_another_version_of_a_scan_are_refused(tmp_path):
    out = relabelled(write_sample(tmp_path, "a.obj"))
    out.write_text(out.read_text().replace("v ", "v 1", 1))
    with pytest.raises(vibus.InputError, match="labels.csv: its x, y and z are not those of"):
        vibus.read(out)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 3 4\n", "4 columns without names"),
        ("1 2 3 10 20 30 4\n", "7 columns without names"),
        ("1 2 3 0.5 0.5 0.5\n", "6 columns without names"),
        ("north,east,up\n1,2,3\n", "line 1: the header must name"),
        ("x y z label label\n1 2 3 4 5\n", "two columns are called 'label'"),
        ("1 2 3\n4 5\n", "line 2: expected 3 values, found 2"),
        ("one 2 3\n4 5 6\n", "line 1: 'one' is not a plain number"),
        ("x,y,z\n1,2,3\n#N/A,5,6\n", "line 3: '#N/A'"),
        ("x;y;z\n1,234;2.5;3\n", "line 2: '1,234'"),
        ("x y z label\n1 2 3 0.5\n", "labels must be whole numbers"),
        ("nan nan nan\n", "every point has NaN"),
        ("x y z\n", "no points"),
    ],
)
def test_text_is_never_guessed_at(tmp_path, text, cause):
    with pytest.raises(vibus.InputError, match=f"a.txt.*{cause}"):
        vibus.read(saved(tmp_path, "a.txt", text))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2,3,\n4,5,6,\n",
        "1,5 2 3\n4 5 6\n",
        "1.5, 2, 3\r4, 5, 6\r",
        "# 2 points 2024\n  1.5   2\t3 \n\n4e0 +5 6",
        '"note","Z","Y","X"\n"a, b","3","2","1,5"\n,6,5,4\n',
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    path = saved(tmp_path, "a.csv", text)
    for each in (path, relabelled(path, IDS[:2])):
        assert vibus.read(each).xyz.tolist() == [[1.5, 2, 3], [4, 5, 6]]


def test_a_named_or_numbered_label_field(tmp_path):
    path = saved(tmp_path, "a.txt", "1 2 3 10 20 30 4\n")
    assert vibus.read(path, label_field="7").labels.tolist() == [4]
    assert vibus.read(relabelled(path, IDS[:1], label_field="7")).fields["original_label"] == 4
    las = las_data()
    las.user_data = np.arange(COUNT) % 2
    las.write(path := tmp_path / "a.las")
    classes = describe_data(path, ReadOptions("User_Data"))["classes"]
    assert [(each["name"], each["points"]) for each in classes] == [("0", 30), ("1", 30)]
    out = laspy.read(relabelled(path, label_field="user_data"))
    assert (out.user_data == IDS).all() and (out.classification == LABELS).all()
    with pytest.raises(vibus.InputError, match="no label field 'specie'.*user_data"):
        describe_data(path, ReadOptions("specie"))


def test_a_pickle_is_never_loaded(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.save(tmp_path / "a.npy", np.array([Touch()]))
    np.savez(tmp_path / "a.npz", xyz=np.eye(3), extra=np.array([Touch()]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(vibus.InputError, match=f"{name}.*(?i:object)"):
            vibus.read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stored", "expected"), [(COLOR * 256 + 200, COLOR), (COLOR, COLOR), (0 * COLOR, None)]
)
def test_las_colour_of_16_bits_8_bits_or_none(tmp_path, stored, expected):
    las = las_data()
    las.red, las.green, las.blue = stored.T
    las.write(tmp_path / "a.las")
    assert np.array_equal(vibus.read(tmp_path / "a.las").color, expected)


def las_with(path, statement):
    las = las_data(3 if isinstance(statement, dict) else 7)
    if isinstance(statement, dict):
        las.vlrs.append(record := GeoKeyDirectoryVlr())
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in statement.items()]
        record.geo_keys_header.number_of_keys = len(statement)
    elif statement.startswith("EPSG"):
        las = las_data(7, statement)
    else:
        las.vlrs.append(WktCoordinateSystemVlr(statement))
    las.write(path)
    return path


@pytest.mark.parametrize(
    ("statement", "across", "upward"),
    [
        ("EPSG:2154", 1, 1),
        ("EPSG:2992", 0.3048, 0.3048),
        ("EPSG:2263+5703", SURVEY_FOOT, 1),
        ("EPSG:2991+6360", 1, SURVEY_FOOT),
        ({1024: 1, 3072: 2263}, SURVEY_FOOT, SURVEY_FOOT),
        ({1024: 1, 3072: 32104, 3076: 9003, 4099: 9002}, SURVEY_FOOT, 0.3048),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002, 4096: 5703}, 0.3048, 1),
    ],
)
def test_feet_come_from_the_coordinate_system(tmp_path, statement, across, upward):
    path = las_with(tmp_path / "a.las", statement)
    for scene in (vibus.read(path), vibus.read(relabelled(path), units="mm", up="y")):
        assert np.allclose(scene.xyz, XYZ, 1e-12)
        assert np.allclose(scene.upright(), XYZ * [across, across, upward], 1e-12)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("EPSG:4326", "are degrees"),
        ({1024: 2, 2048: 4326}, "are degrees"),
        ({1024: 3}, "centred on the Earth"),
        ({1024: 1, 3076: 9014}, "a unit of 1.8288 m"),
        ("PROJCS[nonsense", "cannot be parsed.*--units"),
    ],
)
def test_coordinates_that_are_not_lengths_on_a_map(tmp_path, statement, cause):
    with pytest.raises(vibus.InputError, match=f"a.las.*{cause}"):
        vibus.read(las_with(tmp_path / "a.las", statement))


def test_degrees_are_noticed_without_a_coordinate_system(tmp_path):
    field = np.random.default_rng(0).random((500, 3)) * [0.002, 0.001, 20] + [2.35, 48.85, 35]
    np.savetxt(tmp_path / "a.xyz", field)
    with pytest.raises(vibus.InputError, match="a.xyz.*look like degrees"):
        vibus.read(tmp_path / "a.xyz")
    assert len(vibus.read(tmp_path / "a.xyz", units="m")) == 500


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_the_named_axis_ends_up_pointing_up(up):
    upward = np.eye(3)["xyz".index(up[-1])] * (-1 if up[0] == "-" else 1)
    assert np.allclose(vibus.Scene(upward[None], up=up, units="cm").upright(), [0, 0, 0.01])


@pytest.mark.parametrize("text", [False, True])
def test_map_coordinates_in_float32(tmp_path, text):
    tile = np.random.default_rng(0).random((2000, 3)) * [10, 10, 3] + [770_000, 6_277_000, 0]
    vertices = np.rec.fromarrays(tile.T.astype(np.float32), names="x,y,z")
    PlyData([PlyElement.describe(vertices, "vertex")], text).write(tmp_path / "a.ply")
    with pytest.raises(vibus.InputError, match="a.ply.*snapped them to a grid of 0.5"):
        vibus.read(tmp_path / "a.ply")
    with pytest.raises(vibus.InputError, match="snapped"):
        vibus.Scene(tile.astype(np.float32))
    assert len(vibus.Scene(tile.round())) == 2000  # a raster is on a grid by design


# Points, triangles, units, and the sum of all coordinates as PDAL or MeshLab reads them.
# PDAL cannot read two: milk.pcd has pypcd4's sum, and utm17_comma.pcd that of its twins.
PUBLISHED = {
    "laspy/1_4_w_evlr.las": (1000, 0, "us-ft", 3516472463.76),
    "laspy/1_4_w_evlr.laz": (1000, 0, "us-ft", 3516472463.76),
    "laspy/autzen_trim.laz": (110000, 0, "ft", 163473478103.62),
    "laspy/extra.laz": (1065, 0, None, 1585764095.66),
    "laspy/extrabytes.las": (1065, 0, None, 1585764095.66),
    "laspy/file_with_both_wkt_and_geotiff_vlrs.las": (25408, 0, "us-ft", 77517213368.48),
    "laspy/plane.laz": (28185, 0, "m", 158184965509.53),
    "laspy/simple.copc.laz": (1065, 0, "m", 1585764095.66),
    "laspy/simple.las": (1065, 0, None, 1585764095.66),
    "laspy/simple.laz": (1065, 0, None, 1585764095.66),
    "pcl/lamppost.pcd": (1771, 0, None, -21561.757),
    "pcl/milk.pcd": (12575, 0, None, -6837.715),
    "pdal/1.2-with-color.obj": (911, 1672, None, 1356501033.417),
    "pdal/autzen-utm.pcd": (1065, 0, None, 5721991325.24),
    "pdal/box.obj": (8, 12, None, 0.0),
    "pdal/box_texture.obj": (8, 12, None, 0.0),
    "pdal/hyper_box.obj": (16, 24, None, 0.0),
    "pdal/mesh.ply": (4, 2, None, 14.0),
    "pdal/mesh_fixed.ply": (4, 2, None, 14.0),
    "pdal/simple_binary.obj": (3, 0, None, 1.0),
    "pdal/simple_binary.ply": (3, 0, None, 1.0),
    "pdal/simple_text.ply": (3, 0, None, 1.0),
    "pdal/text_extradim.ply": (1, 0, None, -15.739),
    "pdal/utm17_comma.pcd": (10, 0, None, 46109666.06),
    "pdal/utm17_space.pcd": (10, 0, None, 46109666.06),
    "pdal/utm17_tab.pcd": (10, 0, None, 46109666.06),
}
REFUSED = {
    "laspy/simple1_4.las": "claims to be in degrees",
    "pdal/sized_dims.ply": "needs x, y and z",
    "pdal/unsized_dims.ply": "needs x, y and z",
    "pdal/1.2-with-color.obj.mtl": "not a scan format",
}


def test_the_test_files_of_laspy_pdal_and_pcl(tmp_path):
    folder = ROOT.parent / "shared/data/formats"
    if not folder.is_dir():
        pytest.skip("these files are not part of the project")
    for name, (points, faces, units, total) in PUBLISHED.items():
        scene = vibus.read(path := folder / name)
        assert (len(scene), 0 if scene.faces is None else len(scene.faces)) == (points, faces)
        assert scene.units == units and np.isclose(scene.xyz.sum(), total, 1e-8, 1e-3), name
        Scan(path, name).relabel(np.full(points, 5), tmp_path / path.name)
        out = vibus.read(tmp_path / path.name)
        assert (out.xyz == scene.xyz).all() and (out.labels == 5).all() and out.units == units
    for name, cause in REFUSED.items():
        with pytest.raises(vibus.InputError, match=f"{name}.*{cause}"):
            vibus.read(folder / name)
