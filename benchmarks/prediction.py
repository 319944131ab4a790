#!/usr/bin/env python3
"""Points labelled in a second, features included, beside the random forest. For LiDAR data."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from harness import finish, median_seconds
from sklearn.ensemble import RandomForestClassifier
from yardsticks.forest import shape_features

import vibus
from vibus.scenes.datasets import find_dataset
from vibus.scenes.scene import Scene


def side_by_side(scene: Scene, side: int) -> Scene:
    """A square of copies."""
    shifts = np.indices((side, side, 1)).reshape(3, -1).T * np.ptp(scene.xyz, axis=0)
    fields = {name: np.tile(values, side**2) for name, values in scene.fields.items()}
    return Scene(np.concatenate(scene.xyz + shifts[:, None]), fields=fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--run", type=Path, required=True, help="a finished run on that data")
    args = parser.parse_args()
    run, tile = vibus.open_run(args.run), vibus.read(find_dataset(args.data).val[0].path)
    clicks = np.random.default_rng(0).choice(len(tile), 800)
    forest = RandomForestClassifier(class_weight="balanced", n_jobs=-1, random_state=0)
    forest.fit(shape_features(tile.xyz)[clicks], run.predict(tile)[clicks])

    def by_forest(scene: Scene) -> None:
        forest.predict(shape_features(scene.xyz))

    cases = []
    for scene in (tile, side_by_side(tile, 6)):
        ours, theirs = median_seconds(
            partial(run.predict, scene), partial(by_forest, scene), repeats=3
        )
        cases.append(
            {"points": len(scene), "ours": len(scene) / ours, "forest": len(scene) / theirs}
        )
        print(cases[-1], flush=True)
    finish({"points_per_second": min(case["ours"] for case in cases), "cases": cases})


if __name__ == "__main__":
    main()
