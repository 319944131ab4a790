#!/usr/bin/env python3
"""What image features are worth on scans with photos: the default recipe with and without them,
the same run with the validation photos withheld, and a linear classifier on the features alone.

The runs share one cache, which starts empty. They are kept in --out, and resumed from there.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import finish, peak_megabytes, timed

import vibus
from vibus.method.linear import fit_linear
from vibus.runs.folder import RunFolder
from vibus.runs.plans import Plan, make_plan
from vibus.runs.results import Run
from vibus.training.cells import standardisation
from vibus.training.scores import Scorer


def score(plan: Plan, predict: Any) -> float:
    scorer = Scorer(plan.truth.classes.names, plan.job.data.classes.names)
    for cloud, labels in zip(plan.truth.val_clouds, plan.truth.val_labels):
        scorer.add(labels, predict(cloud))
    return scorer.scores()["miou"]


def linear_miou(plan: Plan) -> float:
    """Logistic regression on the image features at the run's own clicks."""
    clicked = plan.job.recipe.clicked
    mean, scale = standardisation([clicked.looks])
    x, classes = (clicked.looks - mean) * scale, len(plan.job.data.classes)
    weight, bias = fit_linear(x, clicked.labels, classes)

    def predict(cloud: Any) -> np.ndarray:
        def logits(view: int) -> np.ndarray:  # a linear map can come before the interpolation
            return (cloud.photos.patches(view) - mean) * scale @ weight.T + bias

        return replace(cloud.photos, patches=logits, width=classes).features().argmax(1)

    return score(plan, predict)


def withheld_miou(plan: Plan, run: Run) -> float:
    model: Any = run.segmenter()
    return score(plan, lambda cloud: model.votes(replace(cloud, photos=None)).labels)


def one_budget(data: Path, points: int, rows: list[str], out: Path) -> dict[str, Any]:
    started = time.process_time()
    seconds, run = timed(lambda: vibus.run(data, out / f"images-{points}", points=points))
    result = {"points": points, "seconds": seconds, "cpu_seconds": time.process_time() - started}
    result |= {"default": run.metrics["miou"], "first": run.metrics["stages"]["finetune"]["miou"]}
    print(result | {"peak_megabytes": peak_megabytes()}, flush=True)
    plan = make_plan(data, RunFolder(run.path), run.settings)
    if "linear" in rows:
        result["linear"] = linear_miou(plan)
    if "withheld" in rows:
        result["withheld"] = withheld_miou(plan, run)
    if "none" in rows:
        plain = vibus.run(data, out / f"none-{points}", points=points, image_features="none")
        result["none"] = plain.metrics["miou"]
    print(result, flush=True)
    return result


def main() -> None:
    rows = ["linear", "withheld", "none"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with photos and a val/")
    parser.add_argument("--points", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--rows", nargs="*", choices=rows, default=rows)
    parser.add_argument("--out", type=Path, default=Path("runs/image-features"))
    args = parser.parse_args()
    with TemporaryDirectory() as cache:
        os.environ["VIBUS_CACHE"] = cache
        finish({"cases": [one_budget(args.data, n, args.rows, args.out) for n in args.points]})


if __name__ == "__main__":
    main()
