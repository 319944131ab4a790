from importlib.util import find_spec

import numpy as np
import pytest
import torch
from conftest import QUICK, require
from engine_checks import check_batch_norm, check_layers, check_network
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import vibus
from vibus.sparse.engines import Backend
from vibus.sparse.grid import VoxelGrid
from vibus.sparse.maps import kernel_offsets
from vibus.sparse.unet import Res16UNet

CPU = torch.device("cpu")


def backend_of(engine, precision="float32"):
    require(engine != "minkowski" or find_spec("MinkowskiEngine"), "run `make minkowski`")
    return Backend(engine, precision)


@pytest.mark.parametrize("engine", ["numba", "torch", "minkowski"])
@pytest.mark.parametrize("widths", [(3, 32, 48, 64, 20), (16, 128, 96, 7, 16)])
def test_layers_match_dense_convolutions(engine, widths):
    check_layers(backend_of(engine), CPU, widths)


@pytest.mark.parametrize("backend", [("numba",), ("torch",), ("torch", "bfloat16"), ("minkowski",)])
def test_a_network_matches_dense_convolutions(backend):
    check_network(backend_of(*backend), CPU)


@pytest.mark.parametrize("engine", ["numba", "torch"])
def test_batch_norm_matches_float64(engine):
    check_batch_norm(backend_of(engine), CPU)


def test_minkowski_engine_matches_ours():
    check_network(backend_of("numba"), CPU, reference=backend_of("minkowski"))


def test_checkpoints_move_between_engines(rooms, trained, tmp_path):
    backend_of("minkowski")
    scene = vibus.read(rooms / "val/room02.ply")
    theirs = vibus.run(rooms, tmp_path / "run", **QUICK, engine="minkowski", until="finetune")
    for run in (trained, theirs):
        a, b = (
            vibus.open_run(run.path, engine).predict(scene) for engine in ("numba", "minkowski")
        )
        assert len(set(a)) > 1 and (a == b).mean() > 0.999


def test_a_missing_engine_says_how_to_install_it(monkeypatch, rooms, tmp_path):
    monkeypatch.setattr("vibus.sparse.engines.find_spec", lambda name: None)
    with pytest.raises(vibus.InputError, match="make minkowski"):
        vibus.run(rooms, tmp_path / "run", engine="minkowski")
    assert not (tmp_path / "run").exists()


def test_34c_has_the_keys_of_a_minkowski_checkpoint():
    weights = Res16UNet(3, "34C").state_dict()
    assert len(weights) + len(["final.kernel", "final.bias"]) == 374
    assert weights["conv0p1s1.kernel"].shape == (125, 3, 32)
    assert weights["convtr7p2s2.kernel"].shape == (8, 96, 96)
    assert weights["block5.0.downsample.0.kernel"].shape == (256 + 128, 256)
    assert "block5.0.downsample.1.bn.running_var" in weights


@given(
    arrays(np.int64, st.tuples(st.integers(1, 60), st.just(3)), elements=st.integers(-4, 4)),
    st.integers(-(2**40), 2**40),
    st.sampled_from([0, 100, 300_000]),
    st.sampled_from(["numba", "torch"]),
)
def test_neighbours_match_brute_force(cells, shift, outlier, engine):
    cells = np.r_[cells, [[outlier, 0, 0]]] + shift
    grid = VoxelGrid([cells])
    occupied = set(map(tuple, cells))
    expected = [[tuple(cell + step) in occupied for step in kernel_offsets(5)] for cell in cells]
    one_channel_for_each_offset = torch.eye(125)[:, None]
    found = (
        Backend(engine)
        .maps(grid, CPU)
        .stem(torch.ones(len(occupied), 1), one_channel_for_each_offset)
    )
    assert (found.numpy()[grid.voxel_of_point] == expected).all()


def test_one_voxel_trains():
    network = Res16UNet(2, "tiny", Backend("numba"))
    network(torch.ones(1, 2), VoxelGrid([np.zeros((1, 3), np.int64)])).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_a_scan_too_wide_for_the_grid_is_refused():
    with pytest.raises(vibus.InputError, match="voxels wide"):
        VoxelGrid([np.array([[0, 0, 0], [2**22, 0, 0]])])
