import os
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"  # tqdm reads this when it is imported
os.environ["HF_HUB_OFFLINE"] = "1"  # no test may download a model

import papermill
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
EXPERIMENT = ROOT / "nbs/experiment.ipynb"
QUICK = {
    "points": 30,
    "pretrain_steps": 2,
    "finetune_steps": 12,
    "batch_size": 2,
    "spectrum_vertices": 300,
    "strategy": "joint",
}


def require(condition, reason):
    """Skip a test whose optional tool is missing. CI has them all, and must skip none."""
    if not condition:
        (pytest.fail if os.getenv("VIBUS_SKIP_NOTHING") else pytest.skip)(reason)


def through_papermill(tmp_path, notebook=EXPERIMENT, **parameters):
    """Execute a notebook, and return what it printed."""
    done = papermill.execute_notebook(
        notebook, tmp_path / "out.ipynb", parameters, progress_bar=False
    )
    return "".join(out.get("text", "") for cell in done.cells for out in cell.get("outputs", []))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VIBUS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    """Two training rooms and one for validation. Tests that change them take a copy."""
    from vibus.scenes.rooms import write_rooms

    return write_rooms(tmp_path_factory.mktemp("data") / "rooms", train=2, val=1, spacing=0.18)


@pytest.fixture(scope="session")
def trained(rooms, tmp_path_factory):
    import vibus

    return vibus.run(rooms, tmp_path_factory.mktemp("runs") / "quick", **QUICK)
