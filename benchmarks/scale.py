#!/usr/bin/env python3
"""Time and memory at ScanNet's size, on generated scans in its layout, and the cost of the
paper's own steps. At 1,201 scans, --data needs 45 GB.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import finish, median_seconds, timed

from vibus.runs.folder import RunFolder
from vibus.runs.plans import make_plan
from vibus.runs.settings import PRESETS, parse_settings
from vibus.runs.stages import bottleneck_objective
from vibus.scenes.datasets import find_dataset
from vibus.scenes.layouts.miniatures import write_scannet, write_semantic3d
from vibus.training.batches import voxelise
from vibus.training.loop import Schedule, prepared_steps, train

SPACING = 0.0211  # gives rooms of 150,000 points
SHORT = "--points 20 --pick official --pretrain-steps 5 --finetune-steps 5 --strategy uncertainty"


def watched(*command: Any) -> dict[str, float]:
    """A command's processor time, and the peak resident memory of all its processes together."""
    start, peak = sum(os.times()[2:4]), 0
    process = psutil.Popen([sys.executable, "-c", *map(str, command)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.1)
    assert process.returncode == 0
    return {"cpu_seconds": sum(os.times()[2:4]) - start, "peak_gb": peak / 1e9}


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e9


def convert(data: Path) -> dict[str, float]:
    code = "from vibus.scenes.datasets import *; import sys; d = find_dataset(sys.argv[1])"
    return watched(f"{code}; read_scenes(d.train + d.val)", data)


def at_size(folder: Path, scans: int) -> dict[str, Any]:
    data, cache = write_scannet(folder / "scannet", (scans, 1, 0), SPACING), folder / "cache"
    os.environ["VIBUS_CACHE"] = str(cache)
    result: dict[str, Any] = {"scans": scans, "conversion": convert(data)}
    result["conversion"]["cache_gb"] = gigabytes(cache)
    for recipe in ("paper", "default"):
        run = ["run", data, "--out", folder / recipe, "--recipe", recipe, *SHORT.split()]
        result[recipe] = watched("import sys, vibus.cli; sys.exit(vibus.cli.main())", *run)
        result[recipe] |= {"cache_gb": gigabytes(cache), "run_gb": gigabytes(folder / recipe)}
    result["points"] = sum(len(scan.arrays()["xyz"]) for scan in find_dataset(data).train)
    return result


def paper_steps(folder: Path) -> dict[str, Any]:
    """Seconds for one scene with the ScanNet preset, and the days that its schedule then takes."""
    data = write_scannet(folder / "scannet", (4, 1, 0), SPACING)
    settings = parse_settings({"preset": "scannet", "recipe": "paper", "points": 200})
    job = make_plan(data, RunFolder(folder / "run"), settings).job
    objectives = {
        "pretrain": bottleneck_objective(job),
        "finetune": job.recipe.objective(job.model()),
    }
    seconds, one_pass = {}, Schedule(4, 1, "sgd", 0.1)
    for name, objective in objectives.items():
        train(objective, Schedule(1, 1), 0)
        seconds[name] = timed(partial(train, objective, one_pass, 0))[0] / 4
    views = prepared_steps(objectives["finetune"], Schedule(40, 1), 0)
    seconds["views"] = timed(partial(list, views))[0] / 40
    model = job.model()
    seconds["predict"] = np.mean(
        [timed(partial(job.recipe.measure, model, n))[0] for n in range(4)]
    )
    preset = PRESETS["scannet"]
    days = {
        "pretrain": seconds["pretrain"] * preset["pretrain_steps"] * settings.pretrain_batch_size,
        "finetune": seconds["finetune"] * preset["finetune_steps"] * preset["batch_size"],
        "views": seconds["views"] * preset["finetune_steps"] * preset["batch_size"],
        "predict": seconds["predict"] * 1201,
    }
    voxels = np.mean([voxelise([cloud]).grid.voxel_count for cloud in job.data.clouds])
    return {"voxels": voxels, "seconds": seconds, "days": {k: v / 86400 for k, v in days.items()}}


def text_speed(folder: Path) -> dict[str, float]:
    """Converting a Semantic3D scan, beside only parsing it with NumPy."""
    (scan,) = find_dataset(write_semantic3d(folder / "semantic3d", SPACING)).val
    for path in scan.sources:
        path.write_bytes(path.read_bytes() * 20)
    ours, numpy = median_seconds(
        lambda: sum(1 for _ in scan.convert(*scan.sources)),
        lambda: list(map(np.loadtxt, scan.sources)),
        repeats=3,
    )
    megabytes = scan.path.stat().st_size / 1e6
    return {"megabytes": megabytes, "ours": megabytes / ours, "loadtxt": megabytes / numpy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a new folder, for scratch")
    parser.add_argument("--scans", type=int, nargs="*", default=[150, 1201])
    parser.add_argument("--parts", nargs="*", choices=["steps", "text"], default=["steps", "text"])
    args = parser.parse_args()
    works = {str(scans): partial(at_size, scans=scans) for scans in args.scans}
    works |= {name: {"steps": paper_steps, "text": text_speed}[name] for name in args.parts}
    result = {}
    for name, work in works.items():
        args.data.mkdir(parents=True)
        os.environ["VIBUS_CACHE"] = str(args.data / "cache")
        result[name] = work(args.data)
        print(name, result[name], flush=True)
        shutil.rmtree(args.data)
    finish(result)


if __name__ == "__main__":
    main()
