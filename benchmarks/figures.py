#!/usr/bin/env python3
"""Make the docs' pictures, and the sample of real values that the mixtures notebook plots."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import finish
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

import vibus
from vibus.explore.palette import GREY, PALETTE
from vibus.explore.plots import plot_points
from vibus.geometry.geodesics import bridge, edge_graph, geodesic_distances, pieces
from vibus.method.spectrum import embed, simplified_surface, spectrum_distances
from vibus.runs.results import Run
from vibus.scenes.datasets import find_dataset

ROOT = Path(__file__).parents[1]


def spectrum_picture(path: Path) -> dict[str, float]:
    """Also checks that the small pieces, where a plain heat solver fails, look like the rest."""
    scene = vibus.read(path)
    piece = pieces(scene.xyz, scene.faces)
    small = piece != np.bincount(piece).argmax()
    clicks = np.random.default_rng(0).choice(len(scene), 100, replace=False)
    distance, cluster = spectrum_distances(embed(scene.xyz, scene.faces), clicks)
    vertices, faces, vertex_of_point = simplified_surface(scene.xyz, scene.faces, 8000)
    source = vertex_of_point[~small][[np.argmin(cdist(scene.xyz[~small], [scene.xyz.mean(0)]))]]
    geodesic = geodesic_distances(vertices, faces, source)[0, vertex_of_point]
    edges = edge_graph(vertices, bridge(vertices, faces))
    along_edges = dijkstra(edges, directed=False, indices=source)[0, vertex_of_point]
    views = {
        "colour": scene.color,
        f"{piece.max() + 1} pieces (the largest in grey)": np.where(small, piece, -1),
        "geodesic distance from one vertex": geodesic,
        "clusters from 100 clicks": cluster,
        "spectrum distance": distance,
        "spectrum distance, small pieces only": distance,
    }
    upright = scene.xyz[:, [0, 2, 1]] * [1, 1, -1]  # this mesh has y down
    _, axes = plt.subplots(2, 3, figsize=(15, 7), dpi=90, layout="constrained")
    for ax, (title, values) in zip(axes.flat, views.items()):
        rows = small if title.endswith("only") else slice(None)
        plot_points(upright[rows], values[rows], ax, title, size=1.5)
    plt.savefig(ROOT / "docs/kitchen-spectrum.jpg")
    return {
        "pieces": int(piece.max() + 1),
        "share_in_small_pieces": float(small.mean()),
        "finite": float(np.isfinite(distance).mean()),
        "quartiles_largest": np.quantile(distance[~small], [0.25, 0.5, 0.75]).tolist(),
        "quartiles_small": np.quantile(distance[small], [0.25, 0.5, 0.75]).tolist(),
        "heat_vs_dijkstra_small": float(np.corrcoef(geodesic[small], along_edges[small])[0, 1]),
    }


def result_picture(run: Run, data: Path) -> None:
    scenes = [vibus.read(scan.path) for scan in find_dataset(data).val]
    xyz = np.concatenate([scene.xyz for scene in scenes])[:, [1, 0, 2]] * [1, -1, 1]
    views = {"vibus": map(run.predict, scenes), "IGN's labels": (scene.labels for scene in scenes)}
    figure, axes = plt.subplots(1, 2, figsize=(12, 4), dpi=90, layout="constrained")
    for ax, (title, ids) in zip(axes, views.items()):
        plot_points(xyz, run.classes.to_numbers(np.concatenate(list(ids))), ax, title, size=1.5)
    key = [Patch(color=color, label=name) for name, color in zip(run.classes.names, PALETTE)]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    plt.savefig(ROOT / "docs/lidarhd.jpg")


def instance_picture(run: Run, data: Path) -> None:
    """Three of the most cluttered scenes, as their camera saw them."""
    _, axes = plt.subplots(3, 3, figsize=(9, 6.3), dpi=90, layout="constrained")
    for row, scan in zip(axes, find_dataset(data).val[-13::6]):
        scene, has_depth = scan.read(), plt.imread(scan.path) > 0
        objects = {"vibus": run.segment(scene)[1].of_point, "labels": scene.instances}
        palette = to_rgba_array([*PALETTE, GREY])[:, :3]
        views = {k: palette[np.where(v < 0, -1, v % len(PALETTE))] for k, v in objects.items()}
        for ax, (title, colors) in zip(row, ({"colour": scene.color / 255} | views).items()):
            image = np.ones((*has_depth.shape, 3))
            image[has_depth] = colors
            ax.imshow(image)
            ax.set_title(title if ax in axes[0] else "")
            ax.set_axis_off()
    plt.savefig(ROOT / "docs/tabletop.jpg")


def write_sample(run: Run, data: Path) -> None:
    names, scans = ("predicted", "uncertainty", "spectrum"), find_dataset(data).train
    scenes = [run.point_values(number, *names) for number in range(len(scans))]
    predicted, uncertainty, spectrum = (np.concatenate([s[name] for s in scenes]) for name in names)
    truth = np.concatenate([run.classes.to_numbers(vibus.read(scan.path).labels) for scan in scans])
    rng, lines = np.random.default_rng(0), ["predicted,uncertainty,spectrum,right"]
    for number, name in enumerate(run.classes.names):
        for i in rng.permutation(np.flatnonzero((predicted == number) & (truth >= 0)))[:1200]:
            lines.append(f"{name},{uncertainty[i]:.2e},{spectrum[i]:.3f},{int(truth[i] == number)}")
    (ROOT / "nbs/method/lidarhd_sample.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds meshes/ and the data sets")
    parser.add_argument("--run", type=Path, required=True, help="a default run on lidarhd")
    parser.add_argument("--paper-run", type=Path, help="one of the paper's recipe, for the sample")
    parser.add_argument("--instance-run", type=Path, help="one on tabletop")
    args = parser.parse_args()
    if args.instance_run:
        instance_picture(vibus.open_run(args.instance_run), args.data / "tabletop")
    result_picture(vibus.open_run(args.run), args.data / "lidarhd")
    if args.paper_run:
        write_sample(vibus.open_run(args.paper_run), args.data / "lidarhd")
    finish(spectrum_picture(args.data / "meshes/kitchen.ply"))


if __name__ == "__main__":
    main()
