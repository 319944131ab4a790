"""One small cloud in every format and encoding, written without vibus."""

import struct

import laspy
import lazrs
import lzf
import numpy as np
import pye57
from laspy.vlrs.known import LasZipVlr
from laspy.vlrs.vlrlist import VLRList
from plyfile import PlyData, PlyElement
from pyproj import CRS

COUNT = 60
_rng = np.random.default_rng(0)
XYZ = (_rng.random((COUNT, 3)) * [30, 20, 5]).round(2)
COLOR = _rng.integers(0, 256, (COUNT, 3))
LABELS = _rng.integers(2, 7, COUNT)
QUADS = _rng.integers(0, COUNT, (8, 4))
PACKED = COLOR @ [2**16, 2**8, 1]


def las_data(point_format=7, crs=None):
    las = laspy.create(point_format=point_format)
    las.header.scales = np.full(3, 0.01)
    if crs:
        las.header.add_crs(CRS(crs))
    las.xyz, las.classification = XYZ, LABELS
    las.red, las.green, las.blue = COLOR.T * 257
    return las


def _las(point_format):
    def write(path):
        las = las_data(point_format, "EPSG:2154")
        las.evlrs = VLRList([laspy.VLR("survey", 1, "", b"notes")]) if point_format > 5 else None
        las.write(path)

    return write


def _copc(path):
    """An octree of a root and one child, with half of the points each."""
    las, half = las_data(), COUNT // 2
    las.update_header()
    header, coding = las.header, lazrs.LazVlr.new_for_compression(7, 0, True)
    header.are_points_compressed = True
    header.vlrs[:] = [laspy.VLR("copc", 1, "", bytes(160)), LasZipVlr(coding.record_data())]
    with path.open("w+b") as file:
        header.write_to(file)
        compressor = lazrs.ParLasZipCompressor(file, coding)
        compressor.reserve_offset_to_chunk_table()
        compressor.compress_chunks([part.tobytes() for part in np.split(las.points.array, 2)])
        compressor.done()
        start = file.seek(header.offset_to_point_data) + 8
        (_, first), (_, second) = lazrs.read_chunk_table(file, coding)
        page = struct.pack("<4iQii", 0, 0, 0, 0, start, first, half)
        page += struct.pack("<4iQii", 1, 0, 0, 0, start + first, second, half)
        header.start_of_first_evlr, header.number_of_evlrs = file.seek(0, 2), 1
        VLRList([laspy.VLR("copc", 1000, "", page)]).write_to(file, as_extended=True)
        info = struct.pack("<5dQQ", 15, 15, 15, 15, 1, header.start_of_first_evlr + 60, 64)
        header.vlrs[0] = laspy.VLR("copc", 1, "", info.ljust(160, b"\0"))
        file.seek(0)
        header.write_to(file)


def _records():
    layout = [(axis, "f8") for axis in "xyz"] + [(name, "u1") for name in ("red", "green", "blue")]
    return np.rec.fromarrays([*XYZ.T, *COLOR.T, LABELS], [*layout, ("scalar_Label", "f4")])


def _ply(**encoding):
    def write(path):
        faces = np.array([(quad,) for quad in QUADS], [("vertex_indices", "i4", 4)])
        elements = [PlyElement.describe(_records(), "vertex"), PlyElement.describe(faces, "face")]
        PlyData(elements, **encoding).write(path)

    return write


def _pcd(encoding):
    """With a field of two values for each point, which a compressed file keeps together."""
    pairs = np.arange(2 * COUNT, dtype="u2").reshape(-1, 2)
    fields = [*XYZ.T.copy(), PACKED.astype("u4"), pairs, LABELS.astype("u4")]
    header = (
        "VERSION .7\nFIELDS x y z rgb pair label\nSIZE 8 8 8 4 2 4\nTYPE F F F U U U\n"
        f"COUNT 1 1 1 1 2 1\nWIDTH {COUNT // 2}\nHEIGHT 2\nPOINTS {COUNT}\nDATA {encoding}\n"
    )
    blocks = b"".join(field.tobytes() for field in fields)
    packed = lzf.compress(blocks, 2 * len(blocks))
    bodies = {
        "ascii": _rows(np.column_stack(fields)).encode(),
        "binary": b"".join(field[row].tobytes() for row in range(COUNT) for field in fields),
        "binary_compressed": struct.pack("<II", len(packed), len(blocks)) + packed,
    }
    return lambda path: path.write_bytes(header.encode() + bodies[encoding])


def _e57(path):
    names = ["cartesianX", "cartesianY", "cartesianZ", "colorRed", "colorGreen", "colorBlue"]
    with pye57.E57(str(path), "w") as file:
        for rows, shift in ((slice(0, 20), np.zeros(3)), (slice(20, None), np.array([9.0, 0, 1]))):
            station = dict(zip(names, [*(XYZ[rows] - shift).T, *COLOR[rows].T]))
            file.write_scan_raw(station, translation=shift)


def _rows(table, separator=" ", start=""):
    return "".join(start + separator.join(f"{x:.10g}" for x in row) + "\n" for row in table)


def _text(content):
    return lambda path: path.write_bytes(content.encode())


_TABLE = np.c_[XYZ, COLOR, LABELS]
SAMPLES = {
    "a.las": _las(3),
    "old.laz": _las(3),
    "new.laz": _las(7),
    "a.copc.laz": _copc,
    "little.ply": _ply(),
    "big.ply": _ply(byte_order=">"),
    "text.ply": _ply(text=True),
    "text.pcd": _pcd("ascii"),
    "binary.pcd": _pcd("binary"),
    "compressed.pcd": _pcd("binary_compressed"),
    "a.e57": _e57,
    "a.obj": _text(_rows(np.c_[XYZ, COLOR / 255], start="v ") + _rows(QUADS + 1, start="f ")),
    "a.pts": _text(f"{COUNT}\n" + _rows(np.c_[XYZ, -LABELS, COLOR])),
    "a.xyz": _text(_rows(_TABLE[:, :6], "\t")),
    "cloudcompare.asc": _text(f"//X Y Z R G B Classification\n{COUNT}\n" + _rows(_TABLE)),
    "spreadsheet.csv": _text(
        "\ufeffYard\r\nX;Y;Z;Red;Green;Blue;Class\r\n" + _rows(_TABLE, ";").replace(".", ",")
    ),
    "table.npy": lambda path: np.save(path, _TABLE[:, :6]),
    "records.npy": lambda path: np.save(path, _records()),
    "a.npz": lambda path: np.savez_compressed(path, points=XYZ, rgb=COLOR, labels=LABELS[:, None]),
}
WITHOUT_LABELS = {"a.e57", "a.obj", "a.pts", "a.xyz", "table.npy"}


def write_sample(folder, name):
    SAMPLES[name](folder / name)
    return folder / name
