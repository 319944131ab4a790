#!/usr/bin/env python3
"""Time and memory on large scans, agreement between tiles, and the latency of one frame.

  predict   `vibus predict` on LAZ files of 5 and 50 million points
  train     `vibus run`, with no flags, on one scan of 10 million points with 200 clicks
  seams     tiled against whole-scan labels, and a shift by 6,000 km
  frame     one RGB-D frame from arrays, with a loaded run. Here --data is a folder of frames

--data is a folder of adjacent LAZ tiles. The large scans are mirrored copies of them, side by side.
--run is a finished run on that data. Linux only.
"""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import laspy
import numpy as np
from harness import finish, median_seconds, timed
from PIL import Image

import vibus
from vibus.scenes.datasets import find_dataset


def merged(data: Path) -> laspy.LasData:
    dataset = find_dataset(data)
    tiles = (laspy.read(scan.path) for scan in dataset.train + dataset.val)
    whole, *others = (laspy.convert(tile, point_format_id=8, file_version="1.4") for tile in tiles)
    for tile in others:
        tile.change_scaling(whole.header.scales, whole.header.offsets)
    records = np.concatenate([tile.points.array for tile in (whole, *others)])
    whole.points = laspy.PackedPointRecord(records, whole.point_format)
    return whole


def write_copies(source: laspy.LasData, across: int, along: int, path: Path) -> int:
    """Every other copy is mirrored, so that the ground runs on unbroken."""
    with laspy.open(path, "w", header=source.header) as writer:
        for place in np.ndindex(across, along):
            records = source.points.array.copy()
            for axis, number in zip("XY", place):
                low, high = records[axis].min(), records[axis].max()
                own = high + low - records[axis] if number % 2 else records[axis]
                records[axis] = own + number * (high - low + 1)
            writer.write_points(laspy.PackedPointRecord(records, source.point_format))
    return across * along * len(source.points)


def command(*arguments: Any) -> dict[str, float]:
    """The cost of one vibus command, start-up included."""
    program = [
        sys.executable,
        "-c",
        "from vibus.cli import main; exit(main())",
        *map(str, arguments),
    ]
    seconds, (_, status, usage) = timed(lambda: os.wait4(subprocess.Popen(program).pid, 0))
    if status:
        sys.exit(f"vibus {arguments[0]} failed")
    cpu = usage.ru_utime + usage.ru_stime
    return {"seconds": seconds, "cpu_seconds": cpu, "peak_gigabytes": usage.ru_maxrss * 1024e-9}


def predict(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    source, cases = merged(args.data), []
    for name, copies in {"small": (3, 4), "large": (10, 12)}.items():
        points = write_copies(source, *copies, scan := scratch / f"{name}.laz")
        cases.append(
            {"points": points} | command("predict", args.run, scan, "--out", scratch / name)
        )
        print(cases[-1], flush=True)
    return {"cases": cases, "growth": cases[1]["seconds"] / cases[0]["seconds"]}


def write_clicked_scan(data: Path, folder: Path) -> int:
    """Copies without labels, but for 200 random clicks."""
    source, scan = merged(data), folder / "scan.laz"
    points = write_copies(source, 4, 6, scan)
    shutil.copy(data / "classes.csv", folder)
    large = laspy.read(scan)
    clicked = large.points[np.random.default_rng(0).choice(points, 400, replace=False)]
    is_listed = find_dataset(data).classes.to_numbers(np.array(clicked.classification)) >= 0  # type: ignore[union-attr]
    rows = np.c_[clicked.x, clicked.y, clicked.z, clicked.classification][is_listed][:200]
    np.savetxt(f"{scan}.clicks.csv", rows, "%.3f,%.3f,%.3f,%d", header="x,y,z,class", comments="")
    source.classification[:] = 0
    return write_copies(source, 4, 6, scan)


def train(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    (folder := scratch / "data").mkdir()
    points = write_clicked_scan(args.data, folder)
    cost = command("run", folder, "--out", scratch / "run")
    run = vibus.open_run(scratch / "run")
    merged(args.data).write(scratch / "one-copy.laz")
    return cost | {
        "points": points,
        "chosen": run.settings.model_dump(include=set(run.manifest.chosen)),
        "stage_seconds": {name: stage["seconds"] for name, stage in run.metrics["stages"].items()},
        "miou_on_one_copy": vibus.evaluate(run, scratch / "one-copy.laz")["miou"],
    }


def seams(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    from vibus.geometry.neighbours import nearest
    from vibus.geometry.tiles import Tiles
    from vibus.runs.models import tiling_of
    from vibus.training.inputs import LazyCloud
    from vibus.training.tiled import label_tiles

    merged(args.data).write(scratch / "whole.laz")
    run, scene = vibus.open_run(args.run), vibus.read(scratch / "whole.laz")
    model, inputs = run.segmenter(), run.manifest.inputs
    cloud, tiling = LazyCloud(scene, inputs), replace(tiling_of(run.settings), points=50_000)
    agrees = label_tiles(model, cloud, tiling).numbers == model.votes(inputs.cloud(scene)).labels
    tiles, xy = Tiles(cloud.positions, len(cloud), tiling), cloud.positions(slice(None))[:, :2]
    at_seam = np.zeros(len(scene), bool)
    for tile in (tiles[number] for number in range(len(tiles))):
        own, borrowed = tile.rows[tile.is_own], tile.rows[~tile.is_own]
        at_seam[own] = nearest(xy[borrowed], xy[own], 1)[0][:, 0] < 4
    shifted = replace(scene, xyz=scene.xyz + [6e6, -6e6, 0])
    return {
        "points": len(scene),
        "tiles": len(tiles),
        "agreement": 100 * agrees.mean(),
        "share_at_seams": 100 * at_seam.mean(),
        "agreement_at_seams": 100 * agrees[at_seam].mean(),
        "changed_by_shift": int((run.predict(shifted) != run.predict(scene)).sum()),
    }


def frame(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    run, path = vibus.open_run(args.run), find_dataset(args.data).val[0].path
    root = path.parent.parent
    depth, color = (np.array(Image.open(p)) for p in (path, root / "color" / f"{path.stem}.jpg"))
    intrinsics = np.loadtxt(root / "intrinsic/intrinsic_depth.txt")[:3, :3]
    pose = np.loadtxt(root / "pose" / f"{path.stem}.txt")

    def label() -> None:
        run.predict(vibus.frame(depth, intrinsics, color, pose))

    first, (median,) = timed(label)[0], median_seconds(label, repeats=11)
    features = run.settings.image_features
    return {"pixels": depth.size, "image_features": features, "first": first, "seconds": median}


def main() -> None:
    parts = {part.__name__: part for part in (predict, train, seams, frame)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--run", type=Path, help="needed by all but train")
    args, results = parser.parse_args(), {}
    if not args.run and set(args.parts) != {"train"}:
        parser.error("give --run")
    for name in args.parts:
        with TemporaryDirectory() as scratch:
            os.environ["VIBUS_CACHE"] = str(Path(scratch, "cache"))
            results[name] = parts[name](args, Path(scratch))
    finish(results)


if __name__ == "__main__":
    main()
