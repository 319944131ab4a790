"""Scenes with an exact number of voxels, for timing engines."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import numpy as np

from vibus.geometry.sampling import voxel_size_for
from vibus.scenes.rooms import generate_room


def generated_rooms() -> Iterator[np.ndarray]:
    """Points of rooms, in units of ScanNet's 2 cm voxels."""
    return (generate_room(seed, spacing=0.015).xyz / 0.02 for seed in count())


def real_scans(data: Path) -> Iterator[np.ndarray]:
    """Every scan of every data set under `data`, in voxels that hold three points on average."""
    from vibus.scenes.datasets import find_dataset  # needs the file libraries, unlike the rest
    from vibus.scenes.files import read

    sets = [data / name for name in ("meshes", "lidarhd", "nyu-rooms") if (data / name).exists()]
    for dataset in map(find_dataset, sets or [data]):
        for scan in dataset.train + dataset.val:
            xyz = read(scan.path).xyz
            yield xyz / voxel_size_for(xyz, len(xyz) / 3)


def joined(scans: Iterable[np.ndarray], voxels: int) -> np.ndarray:
    """The cells of scans laid side by side along x, cut off after `voxels` of them."""
    parts, total, end = [], 0, 0
    for xyz in scans:
        cells = np.unique(np.floor(xyz - xyz.min(0)).astype(np.int64), axis=0) + [end, 0, 0]
        parts.append(cells)
        total, end = total + len(cells), cells[-1, 0] + 1
        if total >= voxels:
            return np.concatenate(parts)[:voxels]
    raise SystemExit(f"the scans hold only {total:,} voxels, not {voxels:,}: give more --data")
