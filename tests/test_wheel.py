"""The wheel, installed away from the clone."""

import os
import re
import shutil
import subprocess
import sys

import nbformat
from conftest import ROOT

WRITE = """
from pathlib import Path
from vibus.explore import notebooks
print(notebooks.__file__)
notebooks.write_notebooks(Path("out"))
"""


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_writes_out_notebooks_with_no_dangling_link(tmp_path):
    clone, installed, out = tmp_path / "clone", tmp_path / "installed", tmp_path / "out"
    for folder in ("docs", "nbs", "vibus"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns(".*"))
    for file in ("MANIFEST.in", "README.md", "pyproject.toml", "settings.ini", "setup.py"):
        shutil.copy(ROOT / file, clone)
    wanted = {
        path.relative_to(clone / "nbs")
        for path in (clone / "nbs").rglob("*.*")
        if path.stem in ("experiment", "sweep") or "tutorials" in path.parts
    }
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, clone)  # by way of the sdist
    shutil.rmtree(clone)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", installed, wheel)

    module = python("-c", WRITE, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})
    assert module.startswith(str(installed))
    assert {path.relative_to(out) for path in out.rglob("*.*")} == wanted
    for path in out.rglob("*.ipynb"):
        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        for address in re.findall(r"\]\(([^):#]+)[)#]", prose):
            assert (path.parent / address).exists(), f"{path.name} links to {address}"
