#!/usr/bin/env python3
"""GPFN's ablations on generated rooms, and its scores on real scans, from label images alone.

Rendered data and runs are kept in --out, so the same command again continues where it stopped.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from harness import finish

import vibus
from vibus.scenes.rooms import write_rooms

GPFN = {"recipe": "gpfn"}
COMPARED: dict[str, dict[str, Any]] = {
    "full": GPFN,
    "default-recipe": {"labels": "images"},
    "3d-labels": GPFN | {"labels": "points"},
}
ROWS: dict[str, dict[str, dict[str, Any]]] = {
    "rooms": {
        **COMPARED,
        "direct": GPFN | {"without": "fusion,visibility"},
        "direct-visibility": GPFN | {"without": "fusion"},
        "rendering": GPFN | {"without": "visibility"},
        "no-graph-no-pyramid": GPFN | {"without": "graph,pyramid"},
        "no-graph": GPFN | {"without": "graph"},
        "no-pyramid": GPFN | {"without": "pyramid"},
        "quarter": GPFN | {"view_share": "1/4"},
        "twelfth": GPFN | {"view_share": "1/12"},
    },
    "lidarhd": COMPARED,
    "nyu-rooms": {"full": GPFN, "from-rooms": GPFN},
}


def labelled_in_images(name: str, data: Path, out: Path) -> Path:
    if name == "nyu-rooms":  # which is labelled in images already
        return data / name
    if not (rendered := out / f"{name}-rendered").exists():
        if name == "rooms" and not (out / name).exists():
            write_rooms(out / name, train=16, val=8)
        vibus.render(out / name if name == "rooms" else data / name, rendered, views=12)
    return rendered


def one_run(name: str, row: str, data: Path, out: Path, seed: int) -> dict[str, Any]:
    options, folder = ROWS[name][row] | {"seed": seed}, out / f"{name}-{row}-{seed}"
    if row == "from-rooms":
        options["init"] = one_run("rooms", "full", data, out, seed)["folder"]
        scratch = one_run(name, "full", data, out, seed)["folder"]
        options["voxel_size"] = vibus.open_run(scratch).settings.voxel_size
    scans, is_new = labelled_in_images(name, data, out), not folder.exists()
    start = time.process_time()
    run = vibus.run(scans, folder, pretrain_seed=seed, **options)
    assert run is not None
    scores = run.metrics["stages"].get("retrain") or run.metrics["stages"]["finetune"]
    visibility = scores.get("visibility", {})
    return {
        "folder": str(folder),
        "processor_seconds": time.process_time() - start if is_new else None,
        **{score: scores[score] for score in ("miou", "mean_accuracy", "accuracy", "iou")},
        "visibility": visibility.get("accuracy"),
        "balanced_visibility": visibility.get("mean_accuracy"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds lidarhd and nyu-rooms")
    parser.add_argument("--sets", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rows", nargs="+", help="default: all of each set's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/gpfn"))
    args = parser.parse_args()
    results = {
        f"{name}, {row}": one_run(name, row, args.data, args.out, args.seed)
        for name in args.sets
        for row in ROWS[name]
        if row in (args.rows or ROWS[name])
    }
    for title, result in results.items():
        figures = (f"{k} {v:.1f}" for k, v in result.items() if isinstance(v, float))
        print(f"{title}:", ", ".join(figures))
    finish({"runs": results})


if __name__ == "__main__":
    main()
