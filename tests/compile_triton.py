"""Compile every Triton kernel as the engine launches it, which needs no GPU, and print JSON.

Layers run on the meta device, with a driver that only names the GPU to compile for.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vibus.sparse import triton_engine, triton_unsorted_engine
from vibus.sparse.grid import VoxelGrid

# By compute capability, the most bytes of shared memory that one program can have.
SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 90: 232_448}
LAYERS = [(torch.bfloat16, 4, 32), (torch.bfloat16, 384, 256), (torch.float32, 128, 96)]


def run_layers(layers):
    device = torch.device("meta")
    grid = VoxelGrid([np.arange(30).reshape(10, 3) * 2])
    maps = triton_engine.maps(grid, device)
    for dtype, input_width, output_width in layers:
        x = torch.empty(10, input_width, dtype=dtype, device=device, requires_grad=True)
        kernel = torch.empty(27, input_width, output_width, device=device, requires_grad=True)
        y, bn = maps.same[0](x, kernel), torch.nn.BatchNorm1d(output_width, device=device)
        maps.normalise(bn, y, y if input_width > 4 else None, True, None).sum().backward()
    triton_unsorted_engine.maps(grid, device).same[0](x, kernel).sum().backward()


def compile_kernels(arch, layers):
    compiled, run = {}, JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = {
            "name": f"{function.fn.__module__.split('.')[-1]}.{kernel.name}",
            "arch": arch,
            "bytes": len(kernel.asm["cubin"]),
            "shared_memory": kernel.metadata.shared,
            "limit": SHARED_MEMORY[arch],
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }

    properties = {"max_shared_mem": SHARED_MEMORY[arch]}
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    with (
        patch.object(JITFunction, "run", compile_only),
        patch("torch.is_autocast_enabled", return_value=False),  # it refuses the meta device
    ):
        run_layers(layers)
    return list(compiled.values())


if __name__ == "__main__":
    arch = int(sys.argv[1])
    print(json.dumps(compile_kernels(arch, LAYERS if arch >= 80 else LAYERS[-1:])))
