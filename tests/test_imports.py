"""Checkpoints of MinkowskiEngine networks."""

import argparse
import os
import re
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from conftest import require

import vibus
from vibus.cli import main
from vibus.scenes.layouts.scannet import SCANNET_IDS
from vibus.scenes.rooms import generate_room
from vibus.sparse.engines import Backend
from vibus.sparse.unet import Res16UNet
from vibus.training.batches import voxelise
from vibus.training.inputs import Inputs


def their_weights(network="tiny", classes=20):
    """Three channels in, and a classifier that is a 1×1 convolution."""
    torch.manual_seed(0)
    backbone = Res16UNet(3, network)
    final = {
        "final.kernel": torch.randn(backbone.width, classes),
        "final.bias": torch.randn(1, classes) / 99,
    }
    return backbone.state_dict() | final


def test_an_imported_network_predicts_as_it_did_on_minkowski_engine(tmp_path):
    require(find_spec("MinkowskiEngine"), "run `make minkowski`")
    weights, room = their_weights("14A"), generate_room(0, spacing=0.18)
    extras = {"epoch": 3, "best_val": np.float64(61), "config": argparse.Namespace(lr=0.1)}
    torch.save({"state_dict": weights, **extras}, tmp_path / "weights.pth")
    report = vibus.import_checkpoint(tmp_path / "weights.pth", tmp_path / "run", "scannet")
    assert report == {"network": "14A", "can_predict": True, "unused": []}

    theirs = Res16UNet(3, "14A", Backend("minkowski")).eval()
    theirs.load_state_dict(weights, strict=False)
    colors = (room.color / 255 - 0.5).astype(np.float32)
    batch = voxelise([replace(Inputs(0.02, []).cloud(room), features=colors)])
    logits = theirs(batch.features, batch.grid) @ weights["final.kernel"] + weights["final.bias"]
    expected = np.array(SCANNET_IDS)[logits.argmax(1)][batch.grid.voxel_of_point]
    assert len(set(expected)) > 2
    assert (vibus.open_run(tmp_path / "run").predict(room) == expected).mean() > 0.999


def test_a_run_starts_from_an_import_whose_other_weights_are_reported(rooms, tmp_path, capsys):
    weights = their_weights(classes=32) | {"projector.0.weight": torch.ones(4, 4)}
    torch.save(weights, tmp_path / "weights.pth", _use_new_zipfile_serialization=False)
    where = [str(tmp_path / "weights.pth"), "--out", str(tmp_path / "imported")]
    assert main(["import-checkpoint", *where, "--preset", "s3dis"]) == 0
    unused = re.findall("unused: (.*)", capsys.readouterr().out)
    assert unused == ["final.kernel", "final.bias", "projector.0.weight"]
    assert "Settings" in vibus.report(tmp_path / "imported").read_text(encoding="utf-8")
    options = {
        "recipe": "paper",
        "preset": "s3dis",
        "init": tmp_path / "imported",
        "until": "pretrain",
    }
    run = vibus.run(rooms, tmp_path / "run", **options)
    assert run.backbone().block3[0].conv1.kernel.equal(weights["block3.0.conv1.kernel"])
    assert (run.settings.voxel_size, run.settings.pretrain_steps) == (0.05, 0)


def test_every_misfit_is_named(tmp_path):
    weights = their_weights() | {
        "bn2.bn.bias": torch.ones(5),
        "block1.7.conv1.kernel": torch.ones(1),
    }
    del weights["conv3p4s2.kernel"]
    torch.save({"state_dict": weights}, tmp_path / "weights.pth")
    named = (
        r"block1.7.conv1.kernel has no place.*bn2.bn.bias .* is \(5,\).*conv3p4s2.kernel .* missing"
    )
    with pytest.raises(vibus.InputError, match=named):
        vibus.import_checkpoint(tmp_path / "weights.pth", tmp_path / "run", "scannet")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_not_run(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    checkpoint = {"state_dict": their_weights(), "config": MakesAFolder()}
    torch.save(checkpoint, tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(vibus.InputError, match="without running code"):
        vibus.import_checkpoint(tmp_path / "weights.pth", tmp_path / "run", "scannet")
    assert not (tmp_path / "made").exists()
