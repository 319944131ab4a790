"""A training step never makes a GPU wait, and the way that it is fed changes no result.

PyTorch's meta device stands for the GPU. It holds no values, so an operation whose result size
depends on them, such as nonzero or a boolean index, raises an error. The other two ways to wait,
reading a value and copying from pageable memory, are counted.
"""

import os
import signal
import subprocess
import sys
import weakref
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from importlib.util import find_spec

import psutil
import pytest
import torch
from conftest import require
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import vibus
from vibus.runs import recipes
from vibus.runs.folder import RunFolder
from vibus.runs.plans import make_plan
from vibus.runs.settings import parse_settings
from vibus.runs.stages import bottleneck_objective
from vibus.sparse.engines import Backend
from vibus.training import loop, prefetch
from vibus.training.checkpoints import Checkpoint
from vibus.training.feature_table import FeatureTable
from vibus.training.objectives import Objective

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")
META = torch.device("meta")
aten = torch.ops.aten


class SynchronisationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["read"] += 1
            return 0
        if function is aten._to_copy.default and args[0].is_meta:
            if kwargs.get("device", META) != META:
                self.counts["read"] += 1
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        elif function is aten._to_copy.default and kwargs.get("device") == META:
            self.counts["blocking copy"] += not kwargs.get("non_blocking")
        elif function in (aten.copy_.default, aten.index.Tensor) and args[0].is_meta:
            sources = args[1] if isinstance(args[1], list) else [args[1]]
            self.counts["blocking copy"] += any(s is not None and s.is_cpu for s in sources)
        return function(*args, **kwargs)


class ConstantCounter(TorchFunctionMode):
    """Making a device tensor from Python values is a blocking copy that the dispatcher misses."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, torch.Tensor.new_tensor) and result.is_meta:
            self.counts["blocking copy"] += 1
        return result


def count_synchronisations(objective, step_count):
    with SynchronisationCounter() as counter, ConstantCounter(counter.counts):
        loop.train(objective, loop.Schedule(step_count, 2, "sgd"), seed=0)
    return counter.counts


@pytest.fixture
def meta_gpu(monkeypatch):
    """The Triton engine's own Python code runs, and its kernel launches are dropped."""
    require(find_spec("triton"), "Triton is not installed")
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **kwargs: None)
    monkeypatch.setattr("vibus.sparse.triton_engine.get_shared_memory", lambda device: 2**18)
    monkeypatch.setattr(Backend, "engine_on", lambda *args: "triton")
    monkeypatch.setattr(Backend, "autocast", lambda *args: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *args: False)
    monkeypatch.setattr(
        "vibus.images.graphs.neighbour_maximum", lambda values, rows: values[rows].amax(1)
    )


def build_objective(data, directory, stage, **settings):
    job = make_plan(data, RunFolder(directory), parse_settings(settings)).job
    torch.manual_seed(0)
    return bottleneck_objective(job) if stage == "pretrain" else job.recipe.objective(job.model())


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("pretrain", {"recipe": "paper"}),
        ("pretrain", {}),
        ("finetune", {"recipe": "paper", "task": "instance"}),
        ("finetune", {"task": "instance"}),
        ("finetune", {"recipe": "gpfn", "labels": "points"}),
        ("finetune", {"recipe": "gpfn"}),
    ],
    ids=str,
)
def test_a_step_has_no_host_synchronisation(
    rooms, tmp_path, meta_gpu, monkeypatch, stage, settings
):
    if settings == {"recipe": "gpfn"}:
        rooms = vibus.render(rooms, tmp_path / "images", views=2, width=64)
    monkeypatch.setattr(
        recipes, "build_feature_table", lambda clouds, _: FeatureTable(clouds, META)
    )
    objective = build_objective(rooms, tmp_path / "run", stage, crop_points=400, **settings)
    count_synchronisations(objective.to(META), 1)  # fills the caches of constants
    one_step, three_steps = (count_synchronisations(objective, count) for count in (1, 3))
    assert three_steps == one_step and one_step["read"] == 1


class LeastSquares(Objective):
    scene_count = 3

    def __init__(self, adjust_loss=lambda loss: loss):
        super().__init__()
        self.guess, self.adjust_loss = torch.nn.Parameter(torch.zeros(1)), adjust_loss

    def prepare(self, draws):
        return torch.tensor([float(draw.scene) for draw in draws])

    def forward(self, values):
        return self.adjust_loss((self.guess - values.to(self.device)).square().mean())


def test_losses_are_read_once_in_fifty_steps():
    assert count_synchronisations(LeastSquares().to(META), 120)["read"] == 3


@pytest.mark.parametrize(
    ("kind", "adjust_loss"),
    [
        ("read", lambda loss: loss + loss.item()),
        ("blocking copy", lambda loss: loss + torch.ones(1).to(META).sum()),
        ("blocking copy", lambda loss: loss + loss.new_tensor(1)),
    ],
)
def test_the_counter_sees_a_synchronisation_in_each_step(kind, adjust_loss):
    objective = LeastSquares(adjust_loss).to(META)
    assert (count_synchronisations(objective, 6) - count_synchronisations(objective, 1))[kind] == 5


def test_a_diverged_state_is_never_saved_between_two_reads(tmp_path, monkeypatch):
    read_losses = loop._iter_losses
    monkeypatch.setattr(loop, "_iter_losses", lambda s, _, c: read_losses(s, 50, c))
    factors, checkpoint = iter([1, 1, torch.nan, 1, 1]), Checkpoint(tmp_path / "state", seconds=0)
    objective = LeastSquares(lambda loss: loss * next(factors))
    with pytest.raises(vibus.InputError, match="diverged at step 3"):
        loop.train(objective, loop.Schedule(5, 1), 0, checkpoint=checkpoint)
    saved_losses = checkpoint.restore(objective, torch.optim.AdamW(objective.parameters()))
    assert len(saved_losses) == 2 and objective.guess.isfinite().all()


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_workers_and_a_feature_table_give_the_same_losses(rooms, tmp_path, monkeypatch, stage):
    def compute_losses(device):
        objective = build_objective(rooms, tmp_path / "run", stage, points=30)
        requests = (draws for draws, _ in zip(loop.draws_by_step(2, 2, 0, 0), range(4)))
        batches = prefetch.iter_batches(objective.prepare, requests, torch.device(device))
        return [objective(batch).item() for batch in batches]

    expected = compute_losses("cpu")
    monkeypatch.setattr(recipes, "build_feature_table", FeatureTable)
    monkeypatch.setattr(prefetch, "_copy_to_device", lambda buffer, *args: buffer)
    assert compute_losses("meta") == pytest.approx(expected, rel=1e-4)


def test_a_batch_is_freed_without_the_garbage_collector(monkeypatch):
    def copy_to_device(host_buffer, *args):
        references.append(weakref.ref(device_buffer := host_buffer.clone()))
        return device_buffer

    references = []
    monkeypatch.setattr(prefetch, "_copy_to_device", copy_to_device)
    for _ in prefetch.iter_batches(torch.ones, range(1, 30), META):
        assert sum(reference() is not None for reference in references) <= 1
    assert len(references) == 28


def test_a_workers_error_reaches_the_caller():
    def prepare(index):
        if index == 2:
            raise vibus.InputError("scan.ply: is truncated")

    with pytest.raises(vibus.InputError, match="scan.ply: is truncated"):
        list(prefetch.iter_batches(prepare, range(9), META))
    assert not [
        child
        for child in psutil.Process().children()
        if child.cmdline() == psutil.Process().cmdline()
    ]


def test_a_killed_worker_is_an_error_and_no_hang():
    def prepare(index):
        if index == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(BrokenProcessPool):
        list(prefetch.iter_batches(prepare, range(9), META))


def test_workers_end_with_a_parent_that_was_killed():
    code = """
import time, torch
from vibus.training.prefetch import iter_batches
batches = iter_batches(float, range(99), torch.device("meta"))
print(next(batches), next(batches), flush=True)
time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(workers) >= 2 and psutil.wait_procs(workers, timeout=60)[1] == []
