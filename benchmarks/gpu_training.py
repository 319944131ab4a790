"""The parts of benchmarks/gpu.py that train: the ScanNet preset's steps, and whole runs."""

import json
import os
import subprocess
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import timed

import vibus
from vibus.runs.folder import RunFolder
from vibus.runs.plans import Plan, make_plan
from vibus.runs.settings import parse_settings
from vibus.runs.stages import bottleneck_objective
from vibus.scenes.layouts.miniatures import write_scannet
from vibus.scenes.rooms import write_rooms
from vibus.training.loop import Schedule, prepared_steps, train
from vibus.training.objectives import Objective

SPACING = 0.0211  # gives rooms of 150,000 points, as in ScanNet


def count_synchronisations(objective: Objective, schedule: Schedule) -> int:
    """Count the calls at which PyTorch waits for the GPU, over one training."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        train(objective, schedule, 0)
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def time_stage(objective: Objective, schedule: Schedule, step_count: int) -> dict[str, float]:
    """Time `step_count` steps of the training loop, starting its worker processes included."""
    train(objective, replace(schedule, steps=3), 0)  # compiles, and fills the caches of constants
    short, long = (count_synchronisations(objective, replace(schedule, steps=n)) for n in (3, 13))
    torch.cuda.reset_peak_memory_stats()
    seconds = timed(partial(train, objective, replace(schedule, steps=step_count), 0))[0]
    (batch,) = prepared_steps(objective, replace(schedule, steps=1), 0)
    first = batch[0][0] if isinstance(batch, list) else batch[0]
    return {
        "voxels": first.grid.voxel_count,
        "seconds": round(seconds / step_count, 4),
        "hours": seconds / step_count * schedule.steps / 3600,
        "synchronisations": (long - short) / 10,
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
    }


def plan_preset(directory: Path) -> Plan:
    data = write_scannet(directory / "scannet", (12, 1, 0), SPACING)
    settings = parse_settings({"preset": "scannet", "recipe": "paper", "points": 200})
    return make_plan(data, RunFolder(directory / "preset"), settings)


def iter_stages(plan: Plan) -> Iterator[tuple[str, Objective, Schedule]]:
    """The true labels stand for the harvested ones, so that every point has a label."""
    job = plan.job
    harvested = [labels.clip(max=len(job.data.classes) - 1) for labels in plan.truth.hidden]
    yield "pretrain", bottleneck_objective(job), job.pretraining
    yield "finetune", job.recipe.objective(job.model()), job.finetuning
    yield "retrain", job.recipe.objective(job.model(), harvested), job.finetuning


def time_preset_steps(options: Namespace) -> dict[str, Any]:
    stages = iter_stages(plan_preset(options.directory))
    steps = {name: time_stage(*stage, options.steps) for name, *stage in stages}
    return {"steps": steps, "scannet_hours": sum(stage["hours"] for stage in steps.values())}


def run_recipes(options: Namespace) -> dict[str, Any]:
    """Train, score and predict. The U-Net recipes run twice, and must store the same weights."""
    rooms = write_rooms(options.directory / "rooms", train=4, val=1, spacing=0.08)
    images = vibus.render(rooms, options.directory / "images", views=8, width=160)
    short = {"points": 100, "pretrain_steps": 20, "finetune_steps": 120, "spectrum_vertices": 500}
    recipes = {
        "default": (rooms, short),
        "paper": (rooms, short | {"recipe": "paper"}),
        "instance": (rooms, short | {"task": "instance"}),
        "gpfn": (images, {"recipe": "gpfn", "finetune_steps": 120, "crop_points": 2048}),
    }
    results, scene = {}, vibus.read(next((rooms / "val").glob("*.ply")))
    for name, (data, settings) in recipes.items():
        weights = set()
        for attempt in range(1 if name == "gpfn" else 2):
            directory = options.directory / f"{name}-{attempt}"
            os.environ["VIBUS_CACHE"] = str(directory / "cache")
            with redirect_stdout(None):
                seconds, run = timed(partial(vibus.run, data, directory / "run", **settings))
            weights.add(tuple(p.read_bytes() for p in sorted(run.path.glob("*/weights.*"))))
        assert len(weights) == 1, f"{name}: two runs with one seed stored different weights"
        correct_count = (run.predict(scene) == scene.labels).sum()
        assert correct_count > np.bincount(scene.labels).max(), f"{name}: no better than a constant"
        results[name] = {"miou": round(run.metrics["miou"], 1), "seconds": round(seconds, 1)}
    return {"recipes": results}


def run_defaults(options: Namespace) -> dict[str, Any]:
    """`vibus run DATA --points 200` in a new process, with empty caches for vibus and Triton."""
    results, program = {}, "import sys, vibus.cli; sys.exit(vibus.cli.main())"
    for index, data in enumerate(options.data):
        directory = options.directory / f"default-run-{index}"
        caches = {name: str(directory / name) for name in ("VIBUS_CACHE", "TRITON_CACHE_DIR")}
        arguments = ["run", data.resolve(), "--points", "200", "--out", directory / "run"]
        command = partial(
            subprocess.check_output,
            [sys.executable, "-c", program, *arguments],
            env=os.environ | caches,
            cwd=Path(vibus.__file__).parents[1],
        )
        seconds = timed(command)[0]
        miou = json.loads((directory / "run/metrics.json").read_bytes())["miou"]
        results[data.name] = {"miou": round(miou, 1), "seconds": round(seconds, 1)}
    return {"runs": results}
