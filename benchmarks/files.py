"""Time and memory of reading a large scan and writing its labelled copy, in each format.

python benchmarks/files.py --data lidarhd --points 5000000 --formats laz las ply pcd csv npz

The scan is one real tile, repeated side by side. Each step runs in a fresh process.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import laspy
import numpy as np

import vibus
from vibus.scenes.datasets import find_dataset
from vibus.scenes.scans import Scan

INPUTS = ["intensity", "return_number", "number_of_returns"]


def make_scan(tile: Path, points: int, path: Path) -> None:
    las, las_path = laspy.read(tile), path.with_suffix(".laz" if path.suffix == ".laz" else ".las")
    step = np.ptp(las.X) + 1
    with laspy.open(las_path, "w", header=las.header) as writer:
        for number, start in enumerate(range(0, points, len(las))):
            copy = las.points[: points - start].copy()
            copy["X"] += number % 27 * step
            copy["Y"] += number // 27 * step
            writer.write_points(copy)
    if path != las_path:
        scene = vibus.read(las_path, only=INPUTS)
        scene.xyz = scene.xyz.round(2)  # or text would print 17 digits
        vibus.write(scene, path)


def measure(step: str, path: Path, points: int) -> str:
    scan, rng = Scan(path, path.name), np.random.default_rng(0)
    ids, confidence = np.full(points, 2, np.int32), rng.random(points, np.float32)
    with TemporaryDirectory() as folder:  # a tiny file loads the libraries
        vibus.write(vibus.Scene(np.eye(3)), tiny := Path(folder, path.name))
        vibus.read(tiny)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if step == "relabel":
        scan.relabel(ids, path.with_stem("labelled"), confidence=confidence)
    else:
        scan.read(only=INPUTS if step == "read inputs" else None)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{step}: {time.process_time() - start:.1f} s, {kilobytes * 1024 / points:.0f} B a point"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of LAS or LAZ tiles")
    parser.add_argument("--points", type=int, default=5_000_000)
    parser.add_argument("--formats", nargs="+", default=["laz", "las", "ply", "pcd", "csv", "npz"])
    arguments = parser.parse_args()
    tile, points = find_dataset(arguments.data).train[0].path, arguments.points
    print("Processor time over all threads, and the rise in peak memory")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for suffix in arguments.formats:
            with TemporaryDirectory() as folder:
                pool.submit(make_scan, tile, points, path := Path(folder, f"a.{suffix}")).result()
                steps = ("read", "read inputs", "relabel")
                results = [pool.submit(measure, step, path, points).result() for step in steps]
                print(
                    suffix, f"{path.stat().st_size / 1e6:.0f} MB", *results, sep=" | ", flush=True
                )


if __name__ == "__main__":
    main()
