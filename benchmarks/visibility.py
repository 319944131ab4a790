"""Visibility: its speed, and its agreement with exact ray casting and with measured depth."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from numba import njit

import vibus
from vibus.geometry.cameras import Camera, look_at
from vibus.geometry.surfaces import cloud_surface
from vibus.geometry.visibility import sight
from vibus.images.viewpoints import choose_cameras
from vibus.scenes.rooms import generate_room
from vibus.scenes.scene import Scene
from vibus.scenes.view import View
from vibus.scenes.views import read_views


def scattered(mesh: Scene, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points drawn at random from the mesh's surface, in no order."""
    corners = mesh.xyz[mesh.faces]
    areas = np.linalg.norm(np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1)), axis=1)
    chosen = rng.choice(len(areas), count, p=areas / areas.sum())
    return np.einsum("ij,ijk->ik", rng.dirichlet([1, 1, 1], count), corners[chosen])


def speed() -> None:
    xyz = scattered(generate_room(0), 1_000_000, np.random.default_rng(0))
    camera = look_at(xyz.mean(0) + [5, 4, 5], xyz.mean(0), 70, 1280, 960)
    print("A million points in one 1280×960 view, median of 7, in processor time")
    for source, depth in {"z-buffer": None, "depth image": np.full((960, 1280), 8.0)}.items():
        seconds = []
        for _ in range(8):
            start = time.process_time()
            seen = sight(camera, xyz, depth)
            seconds.append(time.process_time() - start)
        print(f"  {source}: {np.median(seconds[1:]):.2f} s, {len(seen.rows):,} in view")


@njit(fastmath=True)
def first_hits(rays: np.ndarray, crosses: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    """How far along each ray it first meets a triangle, by trying every one."""
    hits = np.ones(len(rays))
    for ray, (x, y, z) in enumerate(rays):
        for face, w in enumerate(crosses):
            a = w[0, 0] * x + w[0, 1] * y + w[0, 2] * z
            b = w[1, 0] * x + w[1, 1] * y + w[1, 2] * z
            c = w[2, 0] * x + w[2, 1] * y + w[2, 2] * z
            if min(a, b, c) >= 0 and a + b + c > 0:
                hits[ray] = min(hits[ray], volumes[face] / (a + b + c))
    return hits


def distance_behind(mesh: Scene, camera: Camera, xyz: np.ndarray) -> np.ndarray:
    """How far each point lies behind the first surface on its ray."""
    corners = mesh.xyz[mesh.faces] - camera.position
    crosses = np.cross(corners[:, [1, 2, 0]], corners[:, [2, 0, 1]])
    volumes = (corners[:, 0] * crosses[:, 0]).sum(1)
    rays = xyz - camera.position
    hits = first_hits(rays, crosses * np.sign(volumes)[:, None, None], abs(volumes))
    return (1 - hits) * np.linalg.norm(rays, axis=1)


def against_rays() -> None:
    print("Generated rooms against ray casting: % of points that the z-buffer calls visible")
    print("  cloud              unblocked  under 15 cm behind  further behind")
    rng = np.random.default_rng(0)
    rooms = [generate_room(seed) for seed in range(20, 24)]
    for name, count in {"vertices": 0, "5,000": 5000, "50,000": 50_000, "500,000": 500_000}.items():
        gaps, said = [], []
        for room in rooms:
            xyz = scattered(room, count, rng) if count else room.xyz
            for camera in choose_cameras(room, 3, rng):
                seen = sight(camera, xyz)
                seen = seen.part(rng.permutation(len(seen.rows))[:500])
                gaps.append(distance_behind(room, camera, xyz[seen.rows]))
                said.append(seen.is_visible)
        kind = np.digitize(np.concatenate(gaps), [1e-6, 0.15])
        shares = 100 * np.bincount(kind, np.concatenate(said)) / np.bincount(kind)
        print(f"  {name:10}", *(f"{s:9.1f} of {n:5,}" for s, n in zip(shares, np.bincount(kind))))


def kitchen(data: Path, picture: Path | None) -> None:
    xyz = vibus.read(data / "meshes/kitchen.ply").xyz
    views, errors = read_views(data / "kitchen-frames"), []
    for view in views:
        seen = sight(view.depth_picture.camera, xyz)
        measured = view.depth().ravel()[seen.pixels(seen.camera)]
        errors.append(abs(seen.depth - measured)[seen.is_visible & (measured > 0)])
    error = np.concatenate(errors)
    print(
        f"Kitchen: {len(error):,} visible vertices in {len(views)} frames, against measured depth"
    )
    print(f"  median {1000 * np.median(error):.1f} mm, {(error < 0.05).mean():.1%} within 5 cm")
    if picture:
        draw_kitchen(xyz, views[3], picture)


def draw_kitchen(xyz: np.ndarray, view: View, path: Path) -> None:
    surface = cloud_surface(sight(view.depth_picture.camera, xyz))
    drawn = np.where(surface.is_solid, surface.depth, np.nan)
    measured = np.where(view.depth() > 0, view.depth(), np.nan)
    figure, axes = plt.subplots(1, 4, figsize=(13, 2.8), dpi=90, layout="constrained")
    axes[0].imshow(view.photo())
    for ax, depth in zip(axes[1:], (measured, drawn)):
        shown = ax.imshow(depth, vmin=0.5, vmax=3.5)
    figure.colorbar(shown, label="m")
    figure.colorbar(
        axes[3].imshow(100 * (drawn - measured), "coolwarm", vmin=-10, vmax=10), label="cm"
    )
    for ax, title in zip(axes, ("photo", "measured depth", "visible vertices", "difference")):
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder with meshes/ and kitchen-frames/")
    parser.add_argument("--picture", type=Path, help="where to save a picture of the kitchen")
    arguments = parser.parse_args()
    speed()
    against_rays()
    if arguments.data:
        kitchen(arguments.data, arguments.picture)
