#!/usr/bin/env python3
"""Time in the kernel to open a 5-million-point scan, and to use the explorer on a large run."""

import argparse
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import finish, timed
from prediction import side_by_side

import vibus
from vibus.explore.edits import Label, add_click
from vibus.runs.folder import scene_file
from vibus.runs.results import Run
from vibus.scenes.classes import write_classes
from vibus.scenes.datasets import Dataset, find_dataset

POINTS, SCENES = 5_000_000, 1201


def large_scan(dataset: Dataset, path: Path) -> None:
    """Copies of the first training scan side by side, with 200 clicks."""
    tile = dataset.train[0].read()
    side = int(np.ceil((POINTS / len(tile)) ** 0.5))
    scene = side_by_side(tile, side)
    vibus.write(replace(scene, labels=np.tile(tile.labels, side**2)), path)
    for number, row in enumerate(np.random.default_rng(0).choice(len(scene), 200, replace=False)):
        add_click(path, scene.xyz[row], Label(f"class {number % 4}"))


def annotator_seconds(scan: Path) -> dict[str, float]:
    """In a new process, so that opening includes its imports, as it does in a new kernel."""
    code = f"""
import json, vibus
from harness import timed
seconds, annotator = timed(lambda: vibus.annotate({str(scan)!r}, {str(scan.parent / "run")!r}))
print(json.dumps({{
    "points": len(annotator.opened.scene),
    "open": seconds,
    "zoom": timed(lambda: annotator.view.zoom_to(1000))[0],
    "click": timed(lambda: annotator.pick(1000))[0],
}}))"""
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    )


def large_run(run: Run, dataset: Dataset, folder: Path) -> Run:
    """A run of ScanNet's 1,201 scans, each a link to one of this run's."""
    copy, data = shutil.copytree(run.path, folder / "run"), folder / "data"
    data.mkdir()
    if dataset.classes is not None:
        write_classes(dataset.classes, data / "classes.csv")
    names = []
    for number in range(SCENES):
        original = number % len(dataset.train)
        names.append(f"{number:05}{dataset.train[original].path.suffix}")
        (data / names[-1]).symlink_to(dataset.train[original].path.resolve())
        for stage in ("uncertainty", "spectrum", "harvest") if number != original else ():
            scene_file(copy / stage, number).symlink_to(scene_file(copy / stage, original))
    manifest = json.loads((copy / "run.json").read_text()) | {"data": str(data), "scenes": names}
    (copy / "run.json").write_text(json.dumps(manifest))
    return vibus.open_run(copy)


def explorer_seconds(run: Run) -> dict[str, float]:
    """For switching and moving, the slowest over every class and strategy."""
    opening, explorer = timed(run.explore)
    switches, moves = [], []
    for strategy in explorer.strategy.options:
        explorer.strategy.value = strategy
        for name in [*explorer.name.options[1:], explorer.name.options[0]]:
            switches.append(timed(lambda name=name: setattr(explorer.name, "value", name))[0])
            moves.append(timed(lambda: explorer.move(0.5))[0])
    return {"open": opening, "switch_class": max(switches), "move_threshold": max(moves)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="labelled PLY, LAS or LAZ scans")
    dataset = find_dataset(parser.parse_args().data)
    with TemporaryDirectory() as scratch:
        scan = Path(scratch, "large" + dataset.train[0].path.suffix)
        large_scan(dataset, scan)
        result = {"annotator": annotator_seconds(scan)}
        short = {"points": 20, "pretrain_steps": 0, "finetune_steps": 20, "strategy": "joint"}
        with redirect_stdout(sys.stderr):
            run = vibus.run(dataset.path, Path(scratch, "small"), **short)
        large = large_run(run, dataset, Path(scratch, "many"))
        result["explorer"] = {"scans": SCENES} | explorer_seconds(large)
        finish(result | {"report": timed(lambda: vibus.report(large))[0]})


if __name__ == "__main__":
    main()
