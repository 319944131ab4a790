#!/usr/bin/env python3
"""Instance segmentation with and without pre-training and harvesting, beside Euclidean clustering,
and the speed of grouping. `rooms` as --data stands for generated ones.

Runs are kept in --out, so the same command again continues where it stopped.
"""

import argparse
import shutil
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import YARDSTICKS, finish, median_seconds
from PIL import Image

import vibus
from vibus.method.grouping import Votes, chains, find_objects, peaks
from vibus.scenes.datasets import class_numbers, find_dataset
from vibus.scenes.objects import Objects, labelled_objects
from vibus.scenes.rooms import write_rooms
from vibus.training.instance_scores import InstanceScorer, instance_scores

GEOMETRY: dict[str, Any] = {"image_features": "none"}
ROWS: dict[str, dict[str, Any]] = {
    "default": GEOMETRY,
    "scratch": GEOMETRY | {"pretrain_steps": 0},
    "control": GEOMETRY | {"strategy": "none"},
    "photos": {},
}
FIGURES = ("ap", "ap50", "ap25")


def one_run(row: str, data: Path, points: int, out: Path) -> dict[str, Any]:
    """The scores after each fine-tuning. The first is without harvesting."""
    folder, default = (out / f"{data.resolve().name}-{points}-{name}" for name in (row, "default"))
    if row == "control" and default.exists() and not folder.exists():
        shutil.copytree(default, folder, ignore=shutil.ignore_patterns("harvest", "retrain"))
    stages = vibus.run(data, folder, task="instance", points=points, **ROWS[row]).metrics["stages"]
    scores = {s: {name: stages[s][name] for name in FIGURES} for s in ("finetune", "retrain")}
    return scores | {"seconds": sum(stage["seconds"] for stage in stages.values())}


def euclidean_clusters(data: Path) -> dict[str, Any]:
    """The yardstick's images, scored as ours are. It is given the true object points."""
    dataset = find_dataset(data)
    scorer, classes = InstanceScorer(dataset.classes.names), dataset.classes
    with TemporaryDirectory() as out:
        subprocess.run([sys.executable, YARDSTICKS / "euclidean_clusters.py", data / "val", out])
        for scan in dataset.val:
            scene, has_depth = scan.read(), np.asarray(Image.open(scan.path)) > 0
            labels = class_numbers(scan, scene, classes)
            clusters = np.asarray(Image.open(Path(out, scan.path.name)), int)[has_depth] - 1
            found = labelled_objects(labels, clusters, classes.is_thing)
            sizes = np.bincount(found.of_point + 1)[1:].astype(float)
            true = labelled_objects(labels, scene.instances, classes.is_thing)
            scorer.add(true, Objects(found.of_point, found.classes, sizes))
    return {name: instance_scores([scorer])[name] for name in FIGURES}


def grouping_cost(count: int, side: float, grouping: Any) -> dict[str, float]:
    """For votes spread through a cube this many voxels wide."""
    rng = np.random.default_rng(0)
    aims, offsets = rng.random((count, 3)) * side, rng.normal(0, 3.3, (count, 3))
    votes = Votes(aims - offsets, offsets, np.ones((count, 1)), np.arange(count))
    work = partial(find_objects, votes, np.array([True]), grouping)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": median_seconds(work, repeats=3)[0], "bytes_a_point": peak / count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="none times grouping")
    parser.add_argument("--points", type=int, nargs="+", default=[200, 20])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--out", type=Path, default=Path("runs/instances"))
    args = parser.parse_args()
    result: dict[str, Any] = {}
    for data in args.data:
        if data == Path("rooms") and not (data := args.out / "rooms").exists():
            write_rooms(data, train=16, val=8)
        if (data / "val/instance").exists():
            result[f"{data.name}, euclidean clusters"] = euclidean_clusters(data)
        for row in args.rows:
            for points in args.points:
                result[f"{data.name}, {points}, {row}"] = one_run(row, data, points, args.out)
    for grouping in [] if args.data else (peaks, chains):
        for side in (0, 10, 44, 58, 200):
            result[f"{grouping.__name__}, {side}"] = grouping_cost(200_000, side, grouping)
    finish(result)


if __name__ == "__main__":
    main()
