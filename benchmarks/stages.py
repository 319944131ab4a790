#!/usr/bin/env python3
"""What each stage of the paper's recipe is worth: val mIoU, beside the random forest.

Runs are kept in --out, so the same command again continues where it stopped.
"""

import argparse
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import finish, forest_miou
from yardsticks import direct_spectrum

import vibus
from vibus.geometry.geodesics import bridge
from vibus.method.spectrum import simplified_surface
from vibus.runs.embeddings import cache_file
from vibus.scenes.datasets import find_dataset

ROWS = ["joint", "bottleneck", "scratch", "uncertainty", "spectrum"]
EXACT = "exact-spectrum"


def fill_with_exact_embeddings(data: Path, cache: Path) -> None:
    """Put the yardstick's embedding of our simplified surfaces where a run will find it."""
    os.environ["VIBUS_CACHE"] = str(cache)
    for scan in find_dataset(data).train:
        scene = vibus.read(scan.path)
        if not (path := cache_file(scene, (8000, 0.6, 50))).exists():
            vertices, faces, vertex_of_point = simplified_surface(scene.xyz, scene.faces, 8000)
            rows = direct_spectrum.embed(vertices, bridge(vertices, faces))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, rows=rows, vertex_of_point=vertex_of_point)


def miou(row: str, data: Path, points: int, seed: int, out: Path) -> float:
    """One row's score. Strategies share the earlier stages of the default run."""
    default, folder = out / f"joint-{seed}", out / f"{row}-{seed}"
    options = {"recipe": "paper", "points": points, "seed": seed, "pretrain_seed": seed}
    if row in ("joint", "bottleneck"):
        stages = vibus.run(data, default, **options).metrics["stages"]
        return stages["retrain" if row == "joint" else "finetune"]["miou"]
    if row == "scratch":
        return vibus.run(data, folder, **options, pretrain_steps=0, until="finetune").metrics[
            "miou"
        ]
    if not folder.exists():
        vibus.run(data, default, **options)
        redone = ["harvest", "retrain", *["spectrum"] * (row == EXACT)]
        shutil.copytree(default, folder, ignore=shutil.ignore_patterns(*redone))
    with patch.dict(os.environ):
        if row == EXACT:
            fill_with_exact_embeddings(data, out / "exact-embeddings")
        strategy = row.removeprefix("exact-")
        return vibus.run(data, folder, **options, strategy=strategy).metrics["miou"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--points", type=int, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, EXACT, "forest"], default=[*ROWS, "forest"]
    )
    parser.add_argument("--out", type=Path, default=Path("runs/stages"))
    args = parser.parse_args()
    out = args.out / f"{args.data.resolve().name}-{args.points}"
    result: dict = {"seeds": args.seeds}
    for row in args.rows:
        if row == "forest":
            result[row] = forest_miou(args.data, args.points)
        else:
            result[row] = [miou(row, args.data, args.points, seed, out) for seed in args.seeds]
    finish(result)


if __name__ == "__main__":
    main()
