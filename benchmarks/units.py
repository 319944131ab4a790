#!/usr/bin/env python3
"""How often a scan is refused for its units or its up axis: honest ones, and altered ones."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from harness import finish

from vibus.scenes.datasets import find_dataset, read_scenes
from vibus.scenes.scene import Scene
from vibus.training.stature import doubts, statures


def variants(xyz: np.ndarray) -> dict[str, np.ndarray]:
    is_kept = np.random.default_rng(0).random(len(xyz)) < 0.1
    width = np.ptp(xyz[:, :2], axis=0).max()
    return {
        "as it is": xyz,
        "a tenth of its points": xyz[is_kept],
        "half of it": xyz[xyz[:, 0] <= np.median(xyz[:, 0])],
        "a fifth of its width": xyz[abs(xyz - xyz[len(xyz) // 2])[:, :2].max(1) <= width / 10],
        "its lowest fifth": xyz[xyz[:, 2] <= np.quantile(xyz[:, 2], 0.2)],
        "on a slope of 30%": xyz + 0.3 * (xyz - xyz[0])[:, :1] * [0, 0, 1],
        "in centimetres": xyz * 100,
        "in feet": xyz / 0.3048,
        "with y up": xyz[:, [0, 2, 1]] * [1, 1, -1],
    }


def refusals(data: Path) -> dict[str, int]:
    dataset = find_dataset(data)
    known, counts = statures(read_scenes(dataset.train)), Counter({"scans": len(dataset.val)})
    for scan in dataset.val:
        for name, xyz in variants(scan.read().upright()).items():
            counts[name] += bool(doubts(Scene(xyz), known))
    return dict(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="data sets with val/")
    finish({data.resolve().name: refusals(data) for data in parser.parse_args().data})


if __name__ == "__main__":
    main()
