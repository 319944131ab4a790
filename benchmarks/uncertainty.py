#!/usr/bin/env python3
"""Prediction with ten dropout samples, against one plain prediction."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from harness import finish, median_seconds
from voxel_scenes import generated_rooms, joined, real_scans

from vibus.sparse.unet import Res16UNet
from vibus.training.inference import Segmenter
from vibus.training.inputs import Cloud


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="real scans; without it, generated rooms")
    parser.add_argument("--classes", type=int, default=20)
    args = parser.parse_args()
    cases = []
    for voxels in (10_000, 200_000):
        cells = joined(real_scans(args.data) if args.data else generated_rooms(), voxels)
        features = np.random.default_rng(0).standard_normal((voxels, 4), np.float32)
        cloud = Cloud(cells.astype(np.float32), features, has_color=True)
        for network in ("tiny", "34C"):
            segmenter = Segmenter(Res16UNet(4, network), args.classes)
            segmenter.to(segmenter.backbone.backend.device).predict_with_uncertainty(cloud, 0.5, 10)
            plain, sampled = median_seconds(
                partial(segmenter.votes, cloud),
                partial(segmenter.predict_with_uncertainty, cloud, 0.5, 10),
                repeats=5 if (network, voxels) == ("34C", 200_000) else 21,
            )
            cases.append({"network": network, "voxels": voxels, "plain": plain, "sampled": sampled})
            print(f"{network}, {voxels} voxels: {plain:.3f} s, {sampled / plain:.2f}×", flush=True)
    finish({"ratio": max(case["sampled"] / case["plain"] for case in cases), "cases": cases})


if __name__ == "__main__":
    main()
