"""Read and relabel damaged copies of every sample: damage.py FOLDER COPIES [SEED].

A crash in a native library would end pytest itself, so this runs as a process of its own.
"""

import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from format_samples import SAMPLES, write_sample

from vibus.errors import InputError
from vibus.scenes.scans import Scan


def damaged(data, rng):
    # Sizes and offsets are near the two ends of a file.
    near = min(int(rng.exponential(250)), len(data) - 1)
    place = rng.choice([near, len(data) - 1 - near // 4, rng.integers(len(data))])
    patches = [rng.bytes(1), rng.bytes(8), b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4), b"9" * 12]
    patch = patches[rng.integers(len(patches))]
    endings = [patch + data[place + len(patch) :]] * 4 + [patch + data[place:], b""]
    return data[:place] + endings[rng.integers(len(endings))]


def main(folder, copies, seed=0):
    rng = np.random.default_rng(seed)
    for name in SAMPLES:
        data = (path := write_sample(folder, name)).read_bytes()
        print(name, flush=True)
        for _ in range(copies):
            path.write_bytes(damaged(data, rng))
            with suppress(InputError):
                scene = (scan := Scan(path, name)).read()
                ids = scene.in_file_order(np.ones(len(scene), int))
                scan.relabel(ids, folder / f"labelled-{name}", confidence=np.ones(len(ids)))
    # Peak RSS in kB. ru_maxrss would include the peak of pytest, because exec does not reset it.
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
