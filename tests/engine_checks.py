"""Any engine against dense convolutions. It does without pytest, for benchmarks/gpu.py's sake."""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from vibus.sparse.batch_norm import normalise
from vibus.sparse.engines import Backend
from vibus.sparse.grid import VoxelGrid
from vibus.sparse.maps import Maps
from vibus.sparse.unet import Res16UNet

SIDE = 32  # scenes lie in a cube from -16 to 15


def random_scenes(points):
    """Two noisy shells around the origin, so that coordinates have both signs."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(2, points, 3))
    shells = directions / np.linalg.norm(directions, axis=2, keepdims=True)
    radius = min(14, (points / 12) ** 0.5)
    return list(np.floor(shells * radius + rng.uniform(-1, 1, shells.shape)).astype(np.int64))


class DenseBackend(Backend):
    """Scatters features into full volumes, and convolves those with conv3d."""

    def __init__(self, scenes, grid):
        cells = np.concatenate(
            [np.c_[np.full(len(s), i), s + SIDE // 2] for i, s in enumerate(scenes)]
        )
        finest = cells[np.unique(grid.voxel_of_point, return_index=True)[1]]
        coarser = [np.unique(finest // [1, step, step, step], axis=0) for step in (2, 4, 8, 16)]
        object.__setattr__(self, "levels", [finest, *coarser])

    def convolution(self, source, target, size):
        def convolve(x, kernel):
            scene, i, j, k = self.levels[source].T
            volume = x.new_zeros(scene.max() + 1, *[SIDE >> source] * 3, x.shape[1])
            volume[scene, k, j, i] = x
            volume, weight = volume.movedim(4, 1), kernel.unflatten(0, (size,) * 3)
            if target < source:
                volume = F.conv_transpose3d(volume, weight.permute(3, 4, 0, 1, 2), stride=2)
            else:
                stride, padding = (2, 0) if target > source else (1, size // 2)
                volume = F.conv3d(volume, weight.permute(4, 3, 0, 1, 2), None, stride, padding)
            scene, i, j, k = self.levels[target].T
            return volume[scene, :, k, j, i]

        return convolve

    def maps(self, grid, device):
        return Maps(
            stem=self.convolution(0, 0, 5),
            same=[self.convolution(level, level, 3) for level in range(5)],
            down=[self.convolution(level, level + 1, 2) for level in range(4)],
            up=[self.convolution(level + 1, level, 2) for level in range(4)],
        )


def assert_same(ours, theirs, tolerance):
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = ((a.cpu().float() - b.cpu()).norm() / b.norm().cpu()).item()
        assert error <= tolerance, f"result {number} is off by {error:.1e}"


def _with_gradients(y, inputs):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def check_layers(backend, device, widths=(3, 32, 48, 64, 20), points=1500):
    """A stem, then down, across and up, each with its own widths: outputs and every gradient."""
    scenes = random_scenes(points)
    grid = VoxelGrid(scenes)
    torch.manual_seed(0)
    shapes = [(offsets, *pair) for offsets, pair in zip((125, 8, 27, 8), zip(widths, widths[1:]))]
    tensors = [
        torch.randn(grid.voxel_count, widths[0]),
        *(torch.randn(shape) / 9 for shape in shapes),
    ]

    def results(backend, device):
        inputs = [tensor.to(device).requires_grad_() for tensor in tensors]
        maps, y = backend.maps(grid, device), inputs[0]
        with backend.autocast(device):
            for convolve, kernel in zip(
                (maps.stem, maps.down[0], maps.same[1], maps.up[0]), inputs[1:]
            ):
                y = convolve(y, kernel)
        return _with_gradients(y, inputs)

    dense = results(DenseBackend(scenes, grid), torch.device("cpu"))
    assert_same(results(backend, device), dense, 2e-2 if backend.precision == "bfloat16" else 1e-5)


def network_results(network, backend, device, x, grid):
    """Outputs, gradients, then outputs in evaluation, which show the running statistics."""
    network = copy.deepcopy(network).to(device)
    network.backend = backend
    y, *gradients = _with_gradients(network(x, grid), list(network.parameters()))
    return [y, network.eval()(x, grid).detach()], [torch.cat([g.flatten() for g in gradients])]


def check_network(backend, device, reference=None):
    scenes = random_scenes(2500)
    grid = VoxelGrid(scenes)
    torch.manual_seed(0)
    network, x = Res16UNet(4, "tiny"), torch.randn(grid.voxel_count, 4)
    reference = reference or DenseBackend(scenes, grid)
    ours = network_results(network, backend, device, x, grid)
    theirs = network_results(network, reference, torch.device("cpu"), x, grid)
    # Rounding flips a few ReLUs, which moves gradients more than outputs.
    tolerances = (0.06, 0.4) if backend.precision == "bfloat16" else (1e-4, 1e-2)
    for a, b, tolerance in zip(ours, theirs, tolerances):
        assert_same(a, b, tolerance)


def check_batch_norm(backend, device, row_count=20_000, width=72):
    """The engine's batch norm against PyTorch's in float64, with a mean far from zero.

    With `all_reduce` doubling its input, the reference sees every row twice.
    """
    torch.manual_seed(0)
    dtype = getattr(torch, backend.precision_on(device))
    x, shortcut, dy = (torch.randn(row_count, width).add(m).to(dtype) for m in (20, 0, 0))
    function = backend.maps(VoxelGrid([np.zeros((1, 3), int)]), device).normalise
    bn = torch.nn.BatchNorm1d(width)
    bn.weight.data.normal_(), bn.bias.data.normal_(), bn.running_mean.fill_(20)

    def compute_results(function, layer, relu, copy_count, all_reduce, to):
        inputs = [tensor.to(*to).requires_grad_() for tensor in (x, shortcut)[: 1 + relu]]
        repeated = [tensor.repeat(copy_count, 1) for tensor in inputs] + [None]
        y = function(layer, *repeated[:2], relu, all_reduce)
        gradients = torch.autograd.grad(
            y, [*inputs, *layer.parameters()], dy.to(*to).repeat(copy_count, 1) / copy_count
        )
        return [y[:row_count].detach(), *gradients, layer.running_mean, layer.running_var]

    for training, relu, count in [(1, True, 1), (1, False, 1), (0, True, 1), (1, True, 2)]:
        layer, reference = (copy.deepcopy(bn).train(bool(training)) for _ in range(2))
        before_relu = copy.deepcopy(layer)(x.float()) + shortcut
        dy = dy * (before_relu.abs() > 0.1)  # so that rounding flips no ReLU that matters
        all_reduce = (lambda sums: 2 * sums) if count == 2 else None
        actual = compute_results(function, layer.to(device), relu, 1, all_reduce, [device])
        expected = compute_results(normalise, reference.double(), relu, count, None, [torch.double])
        assert_same(actual, expected, 2e-2 if dtype == torch.bfloat16 else 1e-4)
        assert layer.num_batches_tracked == training


def check_large_indices(device, dtype):
    """The Triton kernels read rows that start past element 2³¹. Only those rows are touched."""
    from vibus.sparse.triton_engine import TritonLinks

    torch.manual_seed(0)
    x = torch.empty(2**26 + 100, 32, dtype=dtype, device=device)
    x[-100:] = torch.randn(100, 32)
    table = torch.randint(len(x) - 100, len(x), (8, 70), dtype=torch.int32, device=device)
    kernel, dy = (torch.randn(shape).to(x) for shape in [(8, 32, 16), (70, 16)])
    links, gathered = TritonLinks(table), x[table].float()
    expected = (gathered @ kernel.float()).sum(0), gathered.mT @ dy.float()
    assert_same([links.product(x, kernel), links.kernel_gradient(x, dy)], expected, 1e-2)
