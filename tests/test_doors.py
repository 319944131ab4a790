"""The command line, Python and papermill do the same thing."""

import ast
import json
import subprocess
import sys

import nbformat
import papermill
import pytest
from conftest import EXPERIMENT, QUICK, ROOT, through_papermill

import vibus
from vibus.cli import main
from vibus.runs.settings import Settings

LAYERS = [
    "errors",
    "geometry",
    "scenes",
    "sparse",
    "method",
    "images",
    "training",
    "runs",
    "explore",
    "api",
    "cli",
]


def test_all_three_doors_give_the_same_run(rooms, trained, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]
    assert main(["run", str(rooms), "--out", str(tmp_path / "cli"), *flags]) == 0
    through_papermill(tmp_path, data=str(rooms), out=str(tmp_path / "papermill"), **QUICK)
    for door in ("cli", "papermill"):
        run = vibus.open_run(tmp_path / door)
        assert run.settings == trained.settings and run.metrics["miou"] == trained.metrics["miou"]


def test_every_door_refuses_an_unknown_name(rooms, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(vibus.InputError, match="unknown setting 'point'"):
        vibus.run(rooms, out, point=20)
    with pytest.raises(SystemExit, match="2"):
        main(["run", str(rooms), "--out", str(out), "--point", "20"])
    with pytest.raises(papermill.PapermillExecutionError, match="unknown setting 'point'"):
        through_papermill(tmp_path, data=str(rooms), out=str(out), point=20)
    assert not out.exists()


def test_the_notebook_and_the_manual_list_every_setting():
    assert set(Settings.model_fields) < set(papermill.inspect_notebook(EXPERIMENT))
    manual = (ROOT / "docs/runs.md").read_text(encoding="utf-8")
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []


def test_reports_as_json(rooms, trained, capsys):
    scene = vibus.read(rooms / "val/room02.ply")
    main(["info", str(rooms / "val/room02.ply"), "--json"])
    info = json.loads(capsys.readouterr().out)
    assert (info["points"], info["faces"]) == (len(scene), len(scene.faces))
    assert info["classes"][0] == {"name": "floor", "ids": [1], "points": (scene.labels == 1).sum()}
    main(["evaluate", str(trained.path), str(rooms), "--json"])
    assert json.loads(capsys.readouterr().out)["miou"] == trained.metrics["miou"]


def test_the_demo_runs_every_stage(tmp_path, capsys):
    short = ["--pretrain-steps=1", "--finetune-steps=2", "--spectrum-vertices=100"]
    assert main(["demo", "--out", str(tmp_path), *short]) == 0
    assert capsys.readouterr().out.count("\nretrain ") == 1
    assert vibus.open_run(tmp_path / "run").metrics["protocol"]["clicks"] == 800


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("vibus", "pydantic"),
        ("vibus.cli", "numpy"),
        ("vibus.runs.info", "torch"),
        ("vibus.runs.embeddings", "torch"),
    ],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; sys.exit('{heavy}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_folder_imports_only_from_the_layers_below_it():
    for layer in LAYERS:
        for path in (ROOT / "vibus" / layer).rglob("*.py"):
            to_top = len(path.relative_to(ROOT / "vibus").parts)
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and (
                    node.level == to_top or str(node.module).startswith("vibus.")
                ):
                    imported = node.module.removeprefix("vibus.").split(".")[0]
                    assert LAYERS.index(imported) <= LAYERS.index(layer), path


def test_notebooks_are_small_and_hold_no_errors():
    for path in (ROOT / "nbs").rglob("[!.]*.ipynb"):
        outputs = [o for cell in nbformat.read(path, 4).cells for o in cell.get("outputs", [])]
        assert path.stat().st_size < 400_000 and not any("traceback" in o for o in outputs), path
