#!/usr/bin/env python3
"""Spectrum analysis, from file to distances and uncached, against the paper's direct route."""

import argparse
import re
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import YARDSTICKS, finish, median_seconds

from vibus.geometry.meshes import simplify
from vibus.geometry.neighbours import nearest
from vibus.method.spectrum import Embedding, embed, embedding_rows, spectrum_distances
from vibus.scenes.files import read


def analyse(path: Path, paper_size: bool) -> int:
    """Returns the number of vertices used: as a run chooses it, or the paper's 8,000."""
    scene = read(path)
    if paper_size:
        vertices, faces = simplify(scene.xyz, scene.faces, 8000)
        embedding = Embedding(
            embedding_rows(vertices, faces), nearest(vertices, scene.xyz, 1)[1][:, 0]
        )
    else:
        embedding = embed(scene.xyz, scene.faces)
    spectrum_distances(embedding, np.random.default_rng(0).choice(len(scene), 100, replace=False))
    return len(embedding.rows)


def direct_seconds(path: Path, saved: Path) -> float:
    """The time that the yardstick reports, which like ours leaves out imports."""
    command = [sys.executable, YARDSTICKS / "direct_spectrum.py", path, "--save", saved]
    return float(re.findall(r"([\d.]+) s", subprocess.check_output(command, text=True))[0])


def captured_subspace(saved: Path) -> float:
    """The mean squared cosine between our embedding of the yardstick's mesh and its own."""
    with np.load(saved) as exact:
        ours = np.linalg.qr(embedding_rows(exact["vertices"], exact["faces"])).Q
        theirs = np.linalg.qr(exact["embedding"]).Q
    return float(((theirs.T @ ours) ** 2).sum() / theirs.shape[1])


def compare(path: Path, repeats: int) -> dict:
    vertices = analyse(path, paper_size=False)
    with TemporaryDirectory() as scratch:
        saved = Path(scratch, "exact.npz")
        direct = statistics.median(direct_seconds(path, saved) for _ in range(repeats))
        captured = captured_subspace(saved)
    ours, at_8000 = median_seconds(
        partial(analyse, path, False), partial(analyse, path, True), repeats=5
    )
    seconds = {"direct": direct, "ours": ours, "ours_at_8000_vertices": at_8000}
    case = {"mesh": path.name, "vertices": vertices, "seconds": seconds, "captured": captured}
    print(case, flush=True)
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="PLY meshes, here or in meshes/")
    parser.add_argument("--repeats", type=int, default=3, help="of the direct route")
    args = parser.parse_args()
    paths = sorted(args.data.glob("meshes/*.ply")) or sorted(args.data.glob("*.ply"))
    cases = [compare(path, args.repeats) for path in paths]
    ratio = min(case["seconds"]["direct"] / case["seconds"]["ours"] for case in cases)
    finish({"ratio": ratio, "captured": min(case["captured"] for case in cases), "cases": cases})


if __name__ == "__main__":
    main()
