"""The timings of benchmarks/gpu.py that leave out data loading: a network, and one convolution."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import numpy as np
import torch
from engine_checks import assert_same
from harness import median_seconds
from triton.testing import do_bench
from voxel_scenes import generated_rooms, joined

from vibus.sparse.engines import Backend
from vibus.sparse.grid import VoxelGrid
from vibus.sparse.triton_engine import TritonLinks
from vibus.sparse.unet import Res16UNet


def time_network(backend: Backend, device: torch.device, cells: np.ndarray) -> dict[str, Any]:
    network, x = Res16UNet(3, "34C", backend).to(device), torch.randn(len(cells), 3)
    grid = VoxelGrid([cells])  # workers make this ahead of time; the neighbour maps are timed

    def run_step(training: bool) -> None:
        network.train(training).zero_grad()
        with torch.set_grad_enabled(training):
            loss = network(x, grid).square().mean()
        if training:
            loss.backward()
        torch.cuda.synchronize()

    steps = partial(run_step, False), partial(run_step, True)
    median_seconds(*steps, repeats=2)  # compiles and warms up
    inference, training = median_seconds(*steps, repeats=5)
    case = {"voxels": len(cells), "engine": backend.engine, "precision": backend.precision}
    return case | {"inference": round(inference, 4), "training": round(training, 4)}


def time_networks(options: Namespace) -> dict[str, Any]:
    scenes = [joined(generated_rooms(), voxel_count) for voxel_count in options.voxels]
    cases = product(scenes, ("torch", "triton", "triton-unsorted"), ("float32", "bfloat16"))
    return {"timings": [time_network(Backend(*names), options.device, c) for c, *names in cases]}


def measure_milliseconds(functions: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Each function's median over three rounds in turn, with the L2 cache emptied between calls."""
    measure = partial(do_bench, return_mode="median")
    rounds = [list(map(measure, functions.values())) for _ in range(3)]
    return {name: round(median(times), 4) for name, times in zip(functions, zip(*rounds))}


def compare_convolution(links: TritonLinks, width: int) -> dict[str, float]:
    """Milliseconds for a 3³ convolution in bfloat16, once both libraries give the same results."""
    from ocnn.nn.kernels import conv_bwd_implicit_gemm_splitk, conv_fwd_implicit_gemm_splitk

    table, row_count = links.table, links.target_count
    x, dy = torch.randn(2, row_count, width, device=table.device, dtype=torch.bfloat16)
    kernel = torch.randn(27, width, width).to(x)
    operands = kernel.permute(2, 0, 1).contiguous(), None, table.T.contiguous()
    functions = {
        "forward": partial(links.product, x, kernel),
        "gradient": partial(links.kernel_gradient, x, dy),
        "ocnn_forward": partial(conv_fwd_implicit_gemm_splitk, x, *operands),
        "ocnn_gradient": partial(conv_bwd_implicit_gemm_splitk, dy, x, *operands, (0, 1, 0)),
        "sorting": lambda: TritonLinks(table).tiles,
        "compacting": lambda: TritonLinks(table).pairs,
    }
    y, gradient, expected_y, expected_gradients = (f() for f in list(functions.values())[:4])
    expected = expected_y.float(), expected_gradients[1].float().permute(1, 2, 0)
    assert_same([y, gradient], expected, 1e-2)
    return {"voxels": row_count, "channels": width} | measure_milliseconds(functions)


def compare_convolutions(options: Namespace) -> dict[str, Any]:
    """The finest level of a million voxels at 96 channels, and its fourth level at 256."""
    grid = VoxelGrid([joined(generated_rooms(), 1_000_000)])
    levels: Any = Backend("triton").maps(grid, options.device).same
    large, small = (compare_convolution(levels[i].links, width) for i, width in [(0, 96), (3, 256)])
    ratios = {
        f"{name}_ratio": large[f"ocnn_{name}"] / large[name] for name in ("forward", "gradient")
    }
    return ratios | {"convolutions": [large, small]}
