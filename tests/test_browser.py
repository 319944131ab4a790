"""The widgets in real JupyterLab, as `vibus explore` starts it, and the report as a file."""

import json
import re
import shutil
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from conftest import QUICK, require
from lab_driver import CHROMIUM, Notebook, chromium, vibus_server
from playwright.sync_api import expect

import vibus
from vibus.explore.lab import annotator_notebook
from vibus.scenes.clicks import clicks_file
from vibus.scenes.datasets import class_numbers, classes_of, find_dataset

ODD = {"floor": "<b>x</b>", "wall": "=1+1 $x$ </script>"}


@pytest.fixture(scope="module")
def run(rooms, tmp_path_factory):
    """A run whose two largest classes, and one scan, have names that look like markup."""
    data = shutil.copytree(rooms, tmp_path_factory.mktemp("odd") / "rooms")
    table = (data / "classes.csv").read_text()
    (data / "classes.csv").write_text(re.sub("floor|wall", lambda name: ODD[name[0]], table))
    (data / "val/room02.ply").rename(data / "val/<b>y.ply")
    return vibus.run(data, data.parent / "run", **QUICK)


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "chromium is not installed")
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def address(run, tmp_path_factory):
    with vibus_server(tmp_path_factory.mktemp("jupyter"), "explore", run.path) as printed:
        yield printed


@pytest.fixture
def open_notebook(browser, address):
    opened = []
    yield lambda name=None: opened.append(Notebook(browser, address, name)) or opened[-1]
    for notebook in opened:
        notebook.page.close()
        assert notebook.errors == []


def test_the_server_is_on_loopback_and_wants_its_token(address):
    origin, token = re.match(r"(http://127\.0\.0\.1:\d+)/.*token=(\w{32,})", address).groups()
    direct = build_opener(ProxyHandler({}))
    with pytest.raises(HTTPError, match="403"):
        direct.open(f"{origin}/api/contents")
    assert b"explore.ipynb" in direct.open(f"{origin}/api/contents?token={token}").read()


def test_the_explorer_and_the_viewer(open_notebook, run):
    notebook = open_notebook()
    panel, values = notebook.panel, run.point_values(0, "predicted", "labels")
    fit, kept = panel.locator(".js-plotly-plot").first, panel.locator(".kept")

    def points(scene, name, what):
        return np.flatnonzero(run.point_values(scene, what)[what] == run.classes.find(name))

    def drawn_as_kept():
        drawn = notebook.drawn()
        return sorted(drawn.get("kept", []) + drawn.get("kept, but wrong", []))

    pictures = set()
    for name in ODD.values():
        notebook.choose("Class", name)
        harvested = sum(len(points(scene, name, "labels")) for scene in (0, 1))
        expect(kept).to_have_text(f"{harvested:,}")
        notebook.settle()
        assert drawn_as_kept() == points(0, name, "labels").tolist()
        pictures.add(fit.screenshot())
    assert len(pictures) == 2

    panel.get_by_role("slider").first.focus()
    notebook.page.keyboard.press("End")
    expect(kept).to_have_text(f"{sum(len(points(s, name, 'predicted')) for s in (0, 1)):,}")
    notebook.settle()
    assert drawn_as_kept() == points(0, name, "predicted").tolist()
    assert (values["labels"] != values["predicted"])[drawn_as_kept()].any()

    notebook.choose("Strategy", "uncertainty")
    before = kept.inner_text()
    fit.click(position={"x": 200, "y": 200})
    expect(kept).not_to_have_text(before)
    panel.get_by_role("button", name="Save").click()
    expect(panel).to_contain_text("--strategy uncertainty --update")
    assert list(json.loads((run.path / "thresholds.json").read_text())["keep"]["uncertainty"]) == [
        name
    ]
    assert set(ODD.values()) <= set(panel.locator("td").all_inner_texts())

    notebook.turn_to_panel(1)
    notebook.choose("Scan", "val/<b>y.ply")
    notebook.choose("Colour", "truth")
    expect(notebook.panel.locator(".legendtext").first).to_have_text(ODD["floor"])
    expect(notebook.panel.locator(".legendtext").nth(1)).to_have_text(ODD["wall"])


def test_a_clicked_point_is_labelled_after_a_restart(open_notebook, run, tmp_path):
    """Map coordinates, in which single precision cannot tell these points apart."""
    grid = np.indices((9, 9, 1)).reshape(3, -1).T * 0.05
    vibus.write(vibus.Scene(grid + [770_512.31, 6_277_561.8, 21.45]), scan := tmp_path / "yard.laz")
    notebook = open_notebook(annotator_notebook(scan, run.path / "yard").name)
    page, panel = notebook.page, notebook.panel

    def labelled():
        dataset, scene = find_dataset(scan), vibus.read(scan)
        classes = classes_of(dataset, [scene])
        numbers = class_numbers(dataset.train[0], scene, classes)
        return {int(row): classes.names[numbers[row]] for row in np.flatnonzero(numbers >= 0)}

    for number, name in enumerate(ODD.values(), 1):
        panel.get_by_placeholder("New class").press_sequentially(name + "\n")
        expect(panel.get_by_role("button", name=f"[{number}] {name} · 0")).to_be_visible()
    notebook.settle()
    notebook.click_point(23)
    expect(panel).to_contain_text("Saved point 23")
    page.keyboard.press("1")

    x, y = notebook.pixel_of(40)  # turning the scene labels nothing
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 25, y, steps=2)
    page.mouse.up()
    notebook.settle()

    page.mouse.move(*(target := notebook.pixel_of(57)))  # the wheel heads for the mouse
    notebook.settle()
    gap = np.hypot(*np.subtract(notebook.pixel_of(58), target))
    for _ in range(3):
        page.mouse.wheel(0, -100)
    notebook.settle()
    assert np.allclose(notebook.pixel_of(57), target, atol=2)
    assert np.hypot(*np.subtract(notebook.pixel_of(58), target)) > 1.5 * gap

    for row in (57, 58):
        notebook.click_point(row)
        expect(panel).to_contain_text(f"Saved point {row}")
    page.keyboard.press("z")
    expect(panel).to_contain_text("Point 58 is without a click")
    assert labelled() == {23: ODD["wall"], 57: ODD["floor"]}
    assert ",'=1+1" in clicks_file(scan).read_text()

    notebook.restart()
    marks = {name: set(rows) for name, rows in notebook.drawn().items() if len(rows) < 81}
    assert marks == {"=1+1 $x$ &lt;/script&gt;": {23}, "&lt;b&gt;x&lt;/b&gt;": {57}}


def test_the_report_opens_offline(browser, run):
    context, requests, errors = browser.new_context(offline=True), [], []
    page = context.new_page()
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((run.path / "report.html").as_uri(), timeout=90_000)
    expect(page.locator("figure .js-plotly-plot")).to_have_count(4 + len(run.mixtures))
    page.locator(".updatemenu-button", has_text="truth").click()
    expect(page.locator("figure").first.locator(".legendtext").first).to_have_text(ODD["floor"])
    expect(page.locator("body")).to_contain_text("validation scan <b>y.ply")
    for name in ODD.values():  # in the IoU table, the confusion matrix and the mixtures' overview
        assert page.locator("td").all_inner_texts().count(name) == 3
    assert errors == [] and [url for url in requests if url.startswith("http")] == []
    context.close()
