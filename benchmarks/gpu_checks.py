"""The checks of benchmarks/gpu.py: the GPU engines against independent answers."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from engine_checks import check_batch_norm, check_large_indices, check_layers, check_network

from vibus.scenes.rooms import generate_room
from vibus.sparse.engines import Backend
from vibus.sparse.unet import Res16UNet
from vibus.training.batches import Example
from vibus.training.inference import Segmenter
from vibus.training.inputs import Inputs
from vibus.training.objectives import BottleneckObjective, Draw, LabelObjective


def check_training(backend: Backend, device: torch.device) -> None:
    """Both losses fall, and the trained network beats always guessing the commonest class."""
    torch.manual_seed(0)
    room, rng = generate_room(0, spacing=0.2), np.random.default_rng(0)
    cloud = Inputs(0.25, ["color"]).cloud(room)
    segmenter = Segmenter(Res16UNet(4, "tiny", backend), classes=8)
    example = Example(cloud, room.labels, np.ones(len(room), bool))
    for objective in (
        BottleneckObjective(segmenter.backbone, [cloud], 32),
        LabelObjective(segmenter, [example]),
    ):
        optimizer, losses = torch.optim.AdamW(objective.to(device).parameters(), 0.004), []
        for _ in range(30):
            optimizer.zero_grad()
            (loss := objective(objective.prepare([Draw(0, 0, rng), Draw(1, 0, rng)]))).backward()
            optimizer.step()
            losses.append(loss.item())
        assert np.mean(losses[-5:]) < 0.8 * losses[0], losses
    predicted, uncertainty = segmenter.predict_with_uncertainty(cloud, 0.5, 10)
    assert (predicted == room.labels).sum() > np.bincount(room.labels).max()
    assert np.isfinite(uncertainty).all() and uncertainty.max() > 0


def list_checks(device: torch.device) -> dict[str, Callable[[], None]]:
    """Return every check by name. On a CPU, only two that are quick without a GPU."""
    checks = {
        "layers": check_layers,
        "wide layers": partial(check_layers, widths=(16, 384, 256, 96, 7)),
        "batch norm": check_batch_norm,
        "network": check_network,
        "training": check_training,
    }
    cases = list(product(checks, ("torch", "triton"), ("float32", "bfloat16")))
    large = {"large indices: triton": partial(check_large_indices, device, torch.bfloat16)}
    if device.type == "cpu":  # the interpreter is slow, and does not multiply bfloat16
        checks["layers"], large = partial(check_layers, points=150), {}
        cases = [("layers", "triton", "float32"), ("training", "torch", "float32")]
    return large | {
        f"{name}: {engine}, {precision}": partial(checks[name], Backend(engine, precision), device)
        for name, engine, precision in cases
    }
