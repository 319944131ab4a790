"""What the benchmarks share: timing, and the JSON line that each ends with."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

YARDSTICKS = Path(__file__).parent / "yardsticks"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def median_seconds(*works: Callable[[], Any], repeats: int) -> list[float]:
    """The median time of each. They take turns, so a change in machine load hits all alike."""
    rounds = [[timed(work)[0] for work in works] for _ in range(repeats)]
    return [statistics.median(seconds) for seconds in zip(*rounds)]


def peak_megabytes() -> float:
    """This process's peak resident memory. Linux only."""
    # Unlike getrusage, this does not inherit the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def forest_miou(data: Path, points: int) -> list[float]:
    """The random forest's mean and standard deviation, over its own three seeds."""
    command = [sys.executable, YARDSTICKS / "forest.py", data, "--points", str(points)]
    return [float(x) for x in re.findall(r"\d+\.\d", subprocess.check_output(command, text=True))]


def finish(result: dict[str, Any]) -> None:
    machine = {"system": platform.system(), "machine": platform.machine(), "cores": os.cpu_count()}
    print(json.dumps(result | {"hardware": machine}))
