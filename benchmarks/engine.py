#!/usr/bin/env python3
"""Res16UNet34C on the default CPU engine against MinkowskiEngine, neighbour maps included."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from harness import finish, peak_megabytes, timed
from voxel_scenes import generated_rooms, joined, real_scans

from vibus.sparse.engines import Backend
from vibus.sparse.grid import VoxelGrid
from vibus.sparse.unet import Res16UNet


class Trial:
    """One engine on one scene. Each lives in a process of its own, for its own peak memory."""

    current: "Trial"

    def __init__(self, engine: str, cells: np.ndarray) -> None:
        torch.manual_seed(0)
        self.backbone, self.final = Res16UNet(3, "34C", Backend(engine)), torch.nn.Linear(96, 20)
        self.engine = engine
        self.load(cells[:2000])  # a small scene first, to load every kernel
        self.inference()
        self.training()
        self.load(cells)
        Trial.current = self

    def load(self, cells: np.ndarray) -> None:
        self.cells, self.x = cells, torch.randn(len(cells), 3)
        self.labels = torch.randint(20, (len(cells),))
        # MinkowskiEngine needs only coordinates, so it is not charged for our octree.
        self.grid = VoxelGrid([cells]) if self.engine == "minkowski" else None

    def logits(self) -> torch.Tensor:
        return self.final(self.backbone(self.x, self.grid or VoxelGrid([self.cells])))

    @torch.no_grad()
    def inference(self) -> None:
        self.backbone.eval()
        self.logits()

    def training(self) -> None:
        self.backbone.train().zero_grad()
        torch.nn.functional.cross_entropy(self.logits(), self.labels).backward()


def seconds_of(work: str) -> float:
    time.sleep(0.3)  # lets the other engine's threads stop spinning
    return timed(getattr(Trial.current, work))[0]


def start(engine: str, cells: np.ndarray, blas: Path | None) -> ProcessPoolExecutor:
    with patch.dict(os.environ):
        for slows_openblas in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            os.environ.pop(slows_openblas, None)
        if blas and engine == "minkowski":
            os.environ["LD_LIBRARY_PATH"] = str(blas)
        process = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), Trial, (engine, cells)
        )
        process.submit(int).result()
    return process


def compare(cells: np.ndarray, repeats: int, blas: Path | None) -> list[dict[str, float]]:
    """Our figures and MinkowskiEngine's. They take turns, so that machine load hits both alike."""
    with start("auto", cells, blas) as ours, start("minkowski", cells, blas) as theirs:
        results: list[dict[str, float]] = [{}, {}]
        for work in ("inference", "training"):
            rounds = [
                [p.submit(seconds_of, work).result() for p in (ours, theirs)]
                for _ in range(repeats)
            ]
            for result, seconds in zip(results, np.median(rounds, axis=0)):
                result[work] = float(seconds)
        for result, process in zip(results, (ours, theirs)):
            result["megabytes"] = process.submit(peak_megabytes).result()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="real scans; without it, only generated rooms")
    parser.add_argument("--voxels", type=int, nargs="+", default=[10_000, 100_000, 400_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--blas", type=Path, help="a folder with a faster libopenblas.so.0")
    args = parser.parse_args()

    start("auto", joined(generated_rooms(), 3000), None).shutdown()  # compiles the kernels once
    cases = []
    for kind in ["generated", "real"] if args.data else ["generated"]:
        for voxels in args.voxels:
            cells = joined(real_scans(args.data) if kind == "real" else generated_rooms(), voxels)
            repeats = args.repeats * (5 if voxels < 50_000 else 1)
            ours, theirs = compare(cells, repeats, args.blas)
            cases.append({"scene": kind, "voxels": voxels, "ours": ours, "minkowski": theirs})
            pairs = (
                f"{k} {v:.2f} / {theirs[k]:.2f} ({theirs[k] / v:.2f}×)" for k, v in ours.items()
            )
            print(f"{kind} {voxels}:", ", ".join(pairs), flush=True)

    def worst(quantity: str) -> float:
        return min(case["minkowski"][quantity] / case["ours"][quantity] for case in cases)

    ratios = {f"{name}_ratio": worst(name) for name in ("inference", "training")}
    finish(ratios | {"memory_ratio": worst("megabytes"), "precision": "float32", "cases": cases})


if __name__ == "__main__":
    main()
