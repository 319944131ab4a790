#!/usr/bin/env python3
"""The default recipe's val mIoU, beside the paper's recipe, the random forest and an all-labels
ceiling. Other rows give the ablation and the suggested clicks. None uses image features, which
image_features.py measures.

Runs are kept in --out, so the same command again continues where it stopped.
"""

import argparse
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from harness import finish, forest_miou, timed

import vibus
from vibus.runs.settings import INGREDIENTS
from vibus.scenes.datasets import find_dataset

OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "control": {"strategy": "none"},
    "paper": {"recipe": "paper"},
    "ceiling": {"points": None, "strategy": "none"},
    "suggested": {"pick": "suggested"},
    "joint": {"strategy": "joint"},
    "no-bottleneck": {"pretrain_steps": 0},
    **{f"no-{name}": {"without": name} for name in INGREDIENTS},
}
SHARE_EARLY_STAGES = ("control", "joint")
TABLE = ["default", "control", "paper", "forest", "ceiling"]


def one_run(row: str, data: Path, points: int, seed: int, out: Path) -> dict[str, Any]:
    """A row's scores for one seed. The seconds are null unless it ran from the start."""
    options = {"points": points, "seed": seed, "pretrain_seed": seed, "image_features": "none"}
    options |= OPTIONS[row]
    folder = out / f"{data.resolve().name}-{options['points'] or 'all'}-{row}-{seed}"
    if row in SHARE_EARLY_STAGES and not folder.exists():
        source = one_run("default", data, points, seed, out)["folder"]
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("harvest", "retrain"))
    is_new = not folder.exists()
    with TemporaryDirectory() as cache, patch.dict(os.environ, VIBUS_CACHE=cache):
        seconds, run = timed(lambda: vibus.run(data, folder, **options))
    stages = run.metrics["stages"]
    harvest, estimate = stages.get("harvest", {}), stages["finetune"].get("estimate") or {}
    return {
        "folder": str(folder),
        "seconds": seconds if is_new else None,
        "miou": run.metrics["miou"],
        "iou": stages["retrain"]["iou"],
        "finetune_miou": stages["finetune"]["miou"],
        "estimated": {name: estimate.get(name) for name in ("miou", "miou_range", "iou")},
        "hidden_miou": harvest.get("unfiltered", {}).get("miou"),
        "kept": harvest.get("kept"),
        "right": {k: harvest[k]["accuracy"] for k in ("pseudo_labels", "unfiltered") if harvest},
    }


def one_row(row: str, data: Path, points: int, seeds: list[int], out: Path) -> dict[str, Any]:
    if row == "forest":
        return dict(zip(("miou", "deviation"), forest_miou(data, points)))
    runs = [one_run(row, data, points, seed, out) for seed in seeds]
    scores = [run["miou"] for run in runs]
    return {"miou": np.mean(scores), "deviation": np.std(scores), "seeds": seeds, "runs": runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="data sets with val/")
    parser.add_argument("--points", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2, or 0 past 20 scans")
    parser.add_argument("--rows", nargs="+", choices=[*OPTIONS, "forest"], default=TABLE)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()
    cases = []
    for data in args.data:
        seeds = args.seeds or ([0] if len(find_dataset(data).train) > 20 else [0, 1, 2])
        for points in args.points:
            rows = {row: one_row(row, data, points, seeds, args.out) for row in args.rows}
            cases.append({"data": data.resolve().name, "points": points, "rows": rows})
    for case in cases:
        scores = (f"{row} {result['miou']:.1f}" for row, result in case["rows"].items())
        print(f"{case['data']}, {case['points']} points:", ", ".join(scores))
    finish({"cases": cases})


if __name__ == "__main__":
    main()
