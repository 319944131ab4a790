"""How often labels lifted from rendered masks, scribbles and single pixels are right."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from vibus.images.lifting import LabelImage, lift_labels
from vibus.images.rendering import render_view
from vibus.images.viewpoints import choose_cameras
from vibus.scenes.datasets import class_numbers, find_dataset
from vibus.scenes.rooms import generate_room
from vibus.scenes.scene import Scene


def painted(mask: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """One level stroke for each class, through a random pixel that is 3 or more from its border."""
    strokes = np.full_like(mask, -1)
    for number in np.unique(mask[mask >= 0]):
        inside = ndimage.binary_erosion(mask == number, iterations=3)
        if inside.any():
            v, u = rng.choice(np.argwhere(inside))
            strokes[v, u : u + length][inside[v, u : u + length]] = number
    return strokes


def every_pixel(images: list[LabelImage], count: int, visible_only: bool) -> np.ndarray:
    """The plain way: each point takes the commonest label of the pixels that it falls in."""
    votes = np.zeros((count, max(image.labels.max() for image in images) + 2))
    for image in images:
        seen = image.sight.part(np.flatnonzero(image.sight.is_visible | (not visible_only)))
        votes[seen.rows, image.labels.ravel()[seen.pixels(image.camera)]] += 1
    return np.where(votes[:, :-1].any(1), votes[:, :-1].argmax(1), -1)


def lifted(scene: Scene, views: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    rendered = [render_view(scene, camera) for camera in choose_cameras(scene, views, rng)]
    masks = [LabelImage(view.camera, view.sight(scene.xyz), view.labels()) for view in rendered]
    shifted = [replace(mask, labels=np.roll(mask.labels, (2, 2), (0, 1))) for mask in masks]
    kinds = {"masks": masks, "masks, 2 pixels off": shifted}
    for name, length in {"scribbles": 40, "single pixels": 1}.items():
        kinds[name] = [replace(mask, labels=painted(mask.labels, length, rng)) for mask in masks]
    return {name: lift_labels(images, len(scene)) for name, images in kinds.items()} | {
        "masks, every visible point": every_pixel(masks, len(scene), True),
        "2 pixels off, every visible point": every_pixel(shifted, len(scene), True),
        "masks, no visibility": every_pixel(masks, len(scene), False),
    }


def report(title: str, scenes: list[Scene], views: int) -> None:
    rng, found = np.random.default_rng(0), defaultdict(list)
    for scene in scenes:
        for name, labels in lifted(scene, views, rng).items():
            found[name].append(labels)
    truth = np.concatenate([scene.labels for scene in scenes])
    print(f"{title}: {len(truth):,} points, {views} views of each of {len(scenes)} scans")
    for name, parts in found.items():
        labels = np.concatenate(parts)
        is_scored = (labels >= 0) & (truth >= 0)
        each = [
            (truth[is_scored & (labels == n)] == n).mean() for n in np.unique(labels[is_scored])
        ]
        print(
            f"  {name:34} {is_scored.sum():8,} labelled, "
            f"{(labels == truth)[is_scored].mean():6.1%} right, {min(each):6.1%} in the worst class"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a labelled data set, such as lidarhd")
    parser.add_argument("--views", type=int, default=16)
    arguments = parser.parse_args()
    report("generated rooms", [generate_room(seed) for seed in range(20, 24)], arguments.views)
    if arguments.data:
        dataset = find_dataset(arguments.data)
        pairs = [(scan, scan.read()) for scan in dataset.train]
        scenes = [replace(s, labels=class_numbers(scan, s, dataset.classes)) for scan, s in pairs]
        report(arguments.data.name, scenes, arguments.views)
