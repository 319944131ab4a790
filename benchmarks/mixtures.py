#!/usr/bin/env python3
"""Joint mixtures for 20 classes at ScanNet's size, against EM on every value of a sample.

The time covers reading the scenes' files, fitting, and deciding on every point.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import finish, peak_megabytes, timed

from vibus.method.harvesting import PointValues, fit_mixtures, harvest
from vibus.method.mixtures import Mixture
from vibus.runs.results import Run

SCENE, CLASSES = 166_500, 20


def generated_scene(seed: int) -> PointValues:
    """Overlapping components that differ by class, with classes as unequal as ScanNet's."""
    rng, frequency = np.random.default_rng(seed), 1 / np.arange(1, CLASSES + 1)
    predicted = rng.choice(CLASSES, SCENE, p=frequency / frequency.sum()).astype(np.int16)
    bad = rng.random(SCENE) < 0.2 + predicted / 50
    uncertainty = rng.gamma(
        np.where(bad, 1.5, 0.5), np.where(bad, 0.02, 0.001 * (1 + predicted / 5))
    )
    spectrum = 0.01 + 0.98 * rng.beta(np.where(bad, 5, 3), np.where(bad, 4, 6))
    return {
        "predicted": predicted,
        "uncertainty": uncertainty.astype("f4"),
        "spectrum": spectrum.astype("f4"),
    }


def stored_scenes(paths: list[Path]) -> Iterator[PointValues]:
    for path in paths:
        with np.load(path) as arrays:
            yield dict(arrays)


def fit_and_harvest(paths: list[Path]) -> dict[int, Mixture]:
    mixtures = fit_mixtures(partial(stored_scenes, paths), "joint")
    for scene in stored_scenes(paths):
        harvest(scene, "joint", mixtures)
    return mixtures


def agreement(mixtures: dict[int, Mixture], paths: list[Path], values: int) -> dict[str, float]:
    """The share of a random sample on which exact EM, fitted to that sample, decides alike."""
    rng, parts = np.random.default_rng(1), []
    for scene in stored_scenes(paths):
        rows = rng.permutation(len(scene["predicted"]))[: values // len(paths)]
        parts.append({name: array[rows] for name, array in scene.items()})
    sample = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    seconds, exact = timed(lambda: fit_mixtures(lambda: [sample], "joint", sample_size=values))
    same = harvest(sample, "joint", mixtures) == harvest(sample, "joint", exact)
    return {"agreement": 100 * float(same.mean()), "exact_seconds_on_sample": seconds}


def measure(scenes: Iterator[PointValues]) -> dict:
    with TemporaryDirectory() as scratch:
        paths, values = [], 0
        for number, scene in enumerate(scenes):
            paths.append(Path(scratch, f"{number}.npz"))
            np.savez(paths[-1], **scene)
            values += len(scene["predicted"])
        seconds, mixtures = timed(partial(fit_and_harvest, paths))
        case = {"values": values, "seconds": seconds, "megabytes": peak_megabytes()}
        case |= agreement(mixtures, paths, 5_000_000)
    print(case, flush=True)
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a finished run, whose values are a second case")
    parser.add_argument("--values", type=int, default=200_000_000)
    args = parser.parse_args()
    result = measure(map(generated_scene, range(-(-args.values // SCENE))))
    if args.data:
        run = Run(args.data)
        scenes = range(len(run.manifest.scenes))
        real = measure(run.point_values(i, "predicted", "uncertainty", "spectrum") for i in scenes)
        result["real"] = {name: real[name] for name in ("values", "seconds", "agreement")}
    finish(result)


if __name__ == "__main__":
    main()
