#!/usr/bin/env python3
"""Take the pictures of the widgets and the report that the notebooks and the manual show.

vibus fetch lidarhd --out lidarhd
vibus run lidarhd --out runs/lidarhd --points 20
python scripts/screenshots.py runs/lidarhd
"""

import argparse
import re
import shutil
import sys
from base64 import b64encode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat

import vibus
from vibus.explore.edits import Label, add_click
from vibus.explore.lab import annotator_notebook
from vibus.scenes.rooms import ROOM_CLASSES, generate_room

ROOT = Path(__file__).parent.parent
PICTURES = ROOT / "nbs/explore/pictures"
sys.path.insert(0, str(ROOT / "tests"))
from lab_driver import Notebook, chromium, vibus_server  # noqa: E402


def save(subject: Any, name: str, **options: Any) -> None:
    subject.screenshot(path=PICTURES / f"{name}.jpg", quality=80, **options)


def explorer_and_viewer(notebook: Notebook) -> None:
    notebook.choose("Class", "vegetation")
    notebook.choose("Scan", "77055_627760.laz")
    save(notebook.panel, "explorer")
    notebook.choose("Strategy", "joint")
    notebook.choose("Class", "building")
    save(notebook.panel.locator(".js-plotly-plot").first, "joint")
    notebook.turn_to_panel(1)
    notebook.choose("Scan", "val/77060_627760.laz")
    notebook.choose("Colour", "prediction")
    save(notebook.panel, "viewer")


def clicked_room(scan: Path) -> Path:
    room = generate_room(1, spacing=0.03)
    assert room.labels is not None
    vibus.write(vibus.Scene(room.xyz, room.color), scan)
    for point in (found["point"] for found in vibus.suggest(scan, count=40)):
        add_click(scan, room.xyz[point], Label(ROOM_CLASSES[room.labels[point]]))
    return scan


def annotator(notebook: Notebook) -> None:
    notebook.panel.get_by_role("button", name="Next suggestion").click()
    notebook.panel.get_by_text("ringed").wait_for()
    notebook.settle()
    save(notebook.panel, "annotator")


def attach_to_tutorials() -> None:
    """A tutorial is copied out alone, so it carries its pictures inside."""
    for path in (ROOT / "nbs/tutorials").glob("*.ipynb"):
        tutorial = nbformat.read(path, 4)
        for cell in tutorial.cells:
            for name in re.findall(r"\(attachment:(\w+\.jpg)\)", cell.source):
                data = b64encode((PICTURES / name).read_bytes()).decode()
                cell.setdefault("attachments", {})[name] = {"image/jpeg": data}
        nbformat.write(tutorial, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run on lidarhd")
    source = parser.parse_args().run
    with TemporaryDirectory() as scratch, chromium() as browser:
        home = Path(scratch)
        run = shutil.copytree(source, home / "lidarhd")
        clicking = annotator_notebook(clicked_room(home / "room.ply"), run / "room")
        with vibus_server(home, "explore", run) as address:
            for name, take in ((None, explorer_and_viewer), (clicking.name, annotator)):
                take(notebook := Notebook(browser, address, name))
                notebook.page.close()
        page = browser.new_page(viewport={"width": 1120, "height": 1150})
        page.goto(vibus.report(run).as_uri())
        page.wait_for_timeout(3000)
        save(page, "report")
    shutil.copy(PICTURES / "explorer.jpg", ROOT / "docs/explorer.jpg")
    attach_to_tutorials()


if __name__ == "__main__":
    main()
