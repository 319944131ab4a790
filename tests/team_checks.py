"""What the workers of test_teams.py run."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from vibus.scenes.clicks import keep_random
from vibus.scenes.rooms import generate_room
from vibus.sparse.batch_norm import BatchNorm
from vibus.sparse.engines import Backend
from vibus.sparse.grid import VoxelGrid
from vibus.sparse.unet import Res16UNet
from vibus.training import loop, team
from vibus.training.batches import Example
from vibus.training.cell_model import CellSegmenter, CellUNet
from vibus.training.cell_objective import CellObjective
from vibus.training.cells import cells_of, standardisation
from vibus.training.inference import Segmenter
from vibus.training.inputs import Inputs
from vibus.training.objectives import BottleneckObjective, LabelObjective, Objective
from vibus.training.sharing import distribute_module, part_of_mean

# The objective, whether batch norm is frozen, and the batch size.
CASES = [
    ("paper", True, 3),
    ("default", True, 3),
    ("instances", True, 3),
    ("paper", False, 3),
    ("default", False, 6),
    ("bottleneck", False, 3),
    ("bottleneck", False, 1),
    ("paper", True, 4),  # one worker has two views
    ("default", False, 5),
    ("bottleneck", False, 4),
    ("instances", True, 2),  # one worker has none
    ("paper", False, 2),
    ("bottleneck", False, 2),
    ("one voxel", False, 1),
    ("fused norm", False, 4),
    ("fused norm", False, 2),
]


class NormObjective(Objective):
    """Two layers with batch norm, which workers compute with the Triton kernels."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8, bias=False) for _ in range(2))
        self.norms = torch.nn.ModuleList(BatchNorm(8) for _ in range(2))

    def prepare(self, draws):
        rows = [draw.rng.normal(draw.scene, 1, (50 + 100 * draw.scene, 8)) for draw in draws]
        return torch.from_numpy(np.concatenate(rows, dtype=np.float32))

    def forward(self, x):
        engine = "triton" if team.size() > 1 else "torch"
        maps = Backend(engine).maps(VoxelGrid([np.zeros((1, 3), int)]), x.device)
        for layer, norm in zip(self.layers, self.norms):
            x = norm(layer(x), maps.normalise, shortcut=x)
        return part_of_mean(x.sin().sum(), torch.tensor(float(len(x))))


def objective_of(name):
    """Over three rooms of different sizes, with 60 clicks, 3 and none."""
    torch.manual_seed(0)
    if name == "fused norm":
        return NormObjective()
    examples = []
    for seed, clicks in enumerate((60, 3, 0)):
        room = generate_room(seed, spacing=0.2 + 0.1 * seed)
        cloud, labels = Inputs(0.1, ["color"]).cloud(room), keep_random(room.labels, clicks, 0, "")
        if name == "default":
            cells = cells_of(cloud)
            cloud = cells.cloud.take(cells.of_point)
        objects = np.where(labels >= 0, room.instances, -1) if name == "instances" else None
        examples.append(Example(cloud, labels, labels >= 0, objects))
    if name == "bottleneck":
        return BottleneckObjective(Res16UNet(4, "micro"), [e.cloud for e in examples], 32)
    if name == "one voxel":  # at the coarsest level, and mostly at the finer ones
        examples = [
            Example(replace(e.cloud, xyz=e.cloud.xyz / 1000), e.labels.clip(0), e.is_click)
            for e in examples
        ]
    if name in ("paper", "instances", "one voxel"):
        segmenter = Segmenter(Res16UNet(4, "micro"), 8, objects=name == "instances")
        objective = LabelObjective(segmenter, examples)
    else:
        objective = CellObjective(CellSegmenter(CellUNet(3, "micro"), 8), examples)
        objective.segmenter.backbone.set_scaling(*standardisation([examples[0].cloud.features]))
    objective.examples, objective.scene_count = examples, 3  # the unclicked room too
    return objective


def one_step(name, frozen, batch_size):
    """The gradients of a step, batch norm's variances after it, and the scenes that were drawn."""
    objective = objective_of(name)
    norms = [layer for layer in objective.modules() if isinstance(layer, BatchNorm)]
    for layer in norms:
        layer.train(not frozen)
    draws = next(loop.draws_by_step(3, batch_size, 0, 0))
    with team.split_batch(batch_size):
        model = distribute_module(objective)
        model(objective.prepare(draws)).backward()
    return {
        "gradients": np.concatenate(
            [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        ),
        "variances": norms[0].bn.running_var.numpy(),
        "scenes": [draw.scene for draw in draws],
    }


def save_steps(folder):
    with team.joined(torch.device("cpu")):
        for number, case in enumerate(CASES):
            np.savez(Path(folder, f"{number}-{team.rank()}.npz"), **one_step(*case))


def fail(how):
    """The second worker fails while the first waits for it."""
    with team.joined(torch.device("cpu")):
        print("under way", flush=True)
        team.gathered(None)
        if team.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else {}["the cause"]
        team.gathered(None)


def linger(folder):
    Path(folder, str(os.getpid())).touch()
    time.sleep(120)
