"""Real JupyterLab in headless Chromium, for the browser tests and for scripts/screenshots.py."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--use-angle=swiftshader",  # WebGL without a GPU
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
]
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/extensionmanager-extension/plugin": {"enabled": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


def _private_jupyter(home: Path) -> dict[str, str]:
    """An environment in which JupyterLab keeps to `home`, and asks nothing of the internet."""
    for name, values in _SETTINGS.items():
        path = home / f"config/lab/user-settings/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    # A careless user's settings, which vibus must overrule.
    config = {"IdentityProvider": {"token": ""}, "ServerApp": {"ip": "127.0.0.2"}}
    config["LabApp"] = {"extension_manager": "readonly"}
    (home / "config/jupyter_server_config.json").write_text(json.dumps(config))
    folders = {f"JUPYTER_{kind.upper()}_DIR": kind for kind in ("config", "data", "runtime")}
    return os.environ | {name: str(home / kind) for name, kind in folders.items()}


@contextmanager
def vibus_server(home: Path, *arguments):
    """Run a vibus command that starts JupyterLab, and yield the address that it prints."""
    main = "import sys, vibus.cli; sys.exit(vibus.cli.main())"
    command = [sys.executable, "-c", main, *map(str, arguments), "--no-browser"]
    env = _private_jupyter(home)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            address, port = re.search(r"(http://.*?:(\d+)\S+)", server.stdout.readline()).groups()
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield address
        finally:
            server.terminate()
            server.stdout.read()


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        yield browser
        browser.close()


class Notebook:
    """A notebook open in JupyterLab. Everything is done as a person would: by mouse and keys."""

    def __init__(self, browser, address: str, name: str | None = None):
        self.page, self.errors = browser.new_page(viewport={"width": 1500, "height": 1100}), []
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        if name:
            address = re.sub(
                r"/tree/.*\?", f"/workspaces/{Path(name).stem}/tree/{quote(name)}?", address
            )
        self.page.goto(address)
        self.page.get_by_text("| Idle").wait_for()
        self.menu("Run", "Run All Cells")
        self.turn_to_panel(0)

    def turn_to_panel(self, number: int):
        self.panel = self.page.locator(".vibus").nth(number)
        self.wait_for_points()

    def menu(self, title: str, item: str):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def restart(self):
        old = self.panel.element_handle()
        self.menu("Kernel", "Restart Kernel and Run All Cells…")
        self.page.get_by_role("button", name="Confirm Kernel Restart").click()
        self.page.wait_for_function("old => !old.isConnected", arg=old)
        self.wait_for_points()

    @property
    def cloud(self):
        return self.panel.locator(".js-plotly-plot:has(.gl-container canvas)")

    def wait_for_points(self):
        failure = self.page.locator(".jp-OutputArea-output", has_text="Traceback")
        self.cloud.or_(failure).first.wait_for()
        assert failure.all_inner_texts() == []
        self.panel.evaluate("panel => panel.scrollIntoView()")
        self.settle()

    def settle(self):
        """Wait until the kernel has been idle, and the plots drawn, for half a second."""
        self.page.evaluate("""async () => {
          const busy = () => document.querySelector(".vibus.busy, [data-status=busy]")
            || [...document.querySelectorAll(".js-plotly-plot")].some((plot) => plot.busy);
          for (let calm = 0; calm < 10; calm = busy() ? 0 : calm + 1)
            await new Promise((done) => setTimeout(done, 50));
        }""")

    def choose(self, label: str, option: str):
        self.panel.get_by_label(label, exact=True).select_option(label=option)
        self.settle()

    def drawn(self) -> dict[str, list[int]]:
        """The rows of the scan that the browser has in each named series of the 3D view."""
        script = "plot => plot._fullData.map((t) => [t.name, Array.from(t.customdata ?? [])])"
        rows: dict[str, list[int]] = {}
        for name, series in self.cloud.evaluate(script):
            rows.setdefault(name, []).extend(series)
        return rows

    def pixel_of(self, row: int) -> list[float]:
        """Where on the page a point of the scan is drawn, by WebGL's own matrices."""
        return self.cloud.evaluate(
            """(plot, row) => {
              const series = plot._fullData.find((t) => t.customdata?.includes(row));
              const { glplot, dataScale } = plot._fullLayout.scene._scene;
              const at = series.customdata.indexOf(row);
              const box = glplot.canvas.getBoundingClientRect();
              let v = [..."xyz"].map((axis, i) => series[axis][at] * dataScale[i]).concat(1);
              for (const m of ["model", "view", "projection"].map((k) => glplot.cameraParams[k]))
                v = v.map((_, i) => v.reduce((sum, x, j) => sum + m[4 * j + i] * x, 0));
              return [box.x + box.width * (1 + v[0] / v[3]) / 2,
                      box.y + box.height * (1 - v[1] / v[3]) / 2];
            }""",
            row,
        )

    def click_point(self, row: int):
        self.page.mouse.click(*self.pixel_of(row))
        self.settle()
