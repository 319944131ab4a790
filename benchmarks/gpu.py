#!/usr/bin/env python3
"""Every CUDA test and benchmark.

checks       both GPU engines in both precisions, against dense convolutions
network      Res16UNet34C on both engines
convolution  one convolution and its weight gradient, beside ocnn's
steps        the ScanNet preset's training steps, and the hours that its schedule takes
recipes      each recipe from end to end, on generated rooms
runs         default runs on the data sets in --data

The first three need only torch, triton, numpy, scipy, scikit-learn and numba, and ocnn for the
comparison. A part that needs a missing library is listed under "skipped".
"""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path += [str(Path(__file__).parents[1] / directory) for directory in (".", "tests")]
if "--rehearse" in sys.argv:  # shows that the checks run where these are not installed
    absent = ["tqdm", "pydantic", "laspy", "plyfile", "safetensors", "pytest", "PIL", "matplotlib"]
    sys.modules.update(dict.fromkeys([*absent, "pymeshlab", "potpourri3d", "platformdirs"]))

import torch
from gpu_checks import list_checks
from harness import finish

# Each part's module and function. They are imported only when they run.
PARTS = {
    "network": ("gpu_kernels", "time_networks"),
    "convolution": ("gpu_kernels", "compare_convolutions"),
    "steps": ("gpu_training", "time_preset_steps"),
    "recipes": ("gpu_training", "run_recipes"),
    "runs": ("gpu_training", "run_defaults"),
}
HEADLINES = ["scannet_hours", "forward_ratio", "gradient_ratio"]


def run_part(name: str, options: argparse.Namespace) -> dict[str, Any]:
    module, function = PARTS[name]
    return getattr(import_module(module), function)(options)


def run_tasks(tasks: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """Run every task even if some fail, and merge the figures that they return."""
    result: dict[str, Any] = {"passed": [], "failed": [], "skipped": []}
    for name, task in tasks.items():
        try:
            figures = task() or {}
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and "vibus" not in str(error.name):
                result["skipped"].append(f"{name}: needs {error.name}")
            else:
                traceback.print_exc()
                result["failed"].append(name)
        else:
            print(name, figures or "passed", flush=True)
            result["passed"].append(name)
            result |= figures
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--parts", nargs="+", choices=["checks", *PARTS], default=["checks", *PARTS]
    )
    parser.add_argument("--voxels", type=int, nargs="+", default=[10_000, 100_000, 400_000])
    parser.add_argument("--steps", type=int, default=200, help="of each stage of the preset")
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="labelled data sets")
    parser.add_argument("--rehearse", action="store_true", help="a few of the checks, on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        raise SystemExit("PyTorch finds no GPU. To rehearse: TRITON_INTERPRET=1, and --rehearse")
    options.device = torch.device("cpu" if options.rehearse else "cuda")
    tasks = list_checks(options.device) if "checks" in options.parts else {}
    if not options.rehearse:
        tasks |= {name: partial(run_part, name, options) for name in PARTS if name in options.parts}
    with TemporaryDirectory() as directory:
        options.directory = Path(directory)
        os.environ["VIBUS_CACHE"] = str(options.directory / "cache")
        result = run_tasks(tasks)
    card = None if options.rehearse else torch.cuda.get_device_name()
    finish(dict.fromkeys(HEADLINES) | result | {"card": card, "torch": torch.__version__})
    sys.exit(bool(result["failed"]))


if __name__ == "__main__":
    main()
