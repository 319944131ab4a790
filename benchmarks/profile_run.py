#!/usr/bin/env python3
"""Where a finished run's time went: by stage, and within a training step. Also times its use."""

import argparse
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import finish, median_seconds, timed

import vibus
from vibus.runs.folder import RunFolder
from vibus.runs.plans import make_plan
from vibus.runs.stages import bottleneck_objective
from vibus.scenes.datasets import find_dataset
from vibus.training.loop import Schedule, prepared_steps, train
from vibus.training.objectives import Objective

OPERATIONS = {"_Convolve": "convolution", "_Normalise": "batch norm", "aten::mm": "dense products"}


def step_shares(objective: Objective, batch_size: int) -> dict[str, float]:
    """Percentages of a step. The rest is neighbour maps, the loss, the optimiser and Python."""
    schedule = Schedule(12, batch_size)
    train(objective, Schedule(2, batch_size), 0)
    seconds = Counter(views=timed(lambda: list(prepared_steps(objective, schedule, 0)))[0])
    with torch.profiler.profile() as profile:
        total, _ = timed(partial(train, objective, schedule, 0))
    for event in profile.key_averages():
        if name := OPERATIONS.get(event.key.removesuffix("Backward")):
            seconds[name] += event.self_cpu_time_total / 1e6
    return {name: round(100 * part / total) for name, part in seconds.items()}


def command(*arguments: object) -> None:
    program = Path(sys.executable).with_name("vibus")
    subprocess.run([program, *map(str, arguments)], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--run", type=Path, required=True, help="a finished run on that data")
    args = parser.parse_args()
    run, scan = vibus.open_run(args.run), find_dataset(args.data).val[0].path
    reading, plan = timed(partial(make_plan, args.data, RunFolder(args.run), run.settings))
    job, scene = plan.job, vibus.read(scan)
    result = {
        "stages": {
            name: round(stage["seconds"], 1) for name, stage in run.metrics["stages"].items()
        },
        "reading": reading,
        "pretrain_step": step_shares(bottleneck_objective(job), job.pretraining.batch_size),
        "finetune_step": step_shares(
            job.recipe.objective(run.segmenter()), job.finetuning.batch_size
        ),
    }
    (in_python,) = median_seconds(partial(run.predict, scene), repeats=7)
    with TemporaryDirectory() as out:
        from_shell, _ = timed(partial(command, "predict", args.run, scan, "--out", out))
    result["predict"] = {"points": len(scene), "python": in_python, "command": from_shell}
    finish(result | {"help": median_seconds(partial(command, "--help"), repeats=7)[0]})


if __name__ == "__main__":
    main()
