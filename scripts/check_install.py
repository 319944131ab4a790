"""Install vibus into a clean environment outside the checkout, and run demo, run and predict."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
SHORT = ["--pretrain-steps", "2", "--finetune-steps", "10", "--network", "micro"]


def build_wheel(folder: Path) -> Path:
    """By way of the source archive, so that nothing left in build/ can get in."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("*.whl"))


def check(requirement: str, folder: Path, pinned: bool) -> None:
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["VIBUS_CACHE"] = str(folder / "cache")
    venv.create(folder / "env", with_pip=True)
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")

    def call(program: str, *arguments: str | Path) -> None:
        print("$", program, *arguments, flush=True)
        command = [shutil.which(program, path=programs), *arguments]
        subprocess.run(command, check=True, cwd=folder, env=environment)

    pins = ["--constraint", ROOT / "requirements.txt"] if pinned else []
    call("python", "-m", "pip", "install", "--quiet", "--no-compile", *pins, requirement)
    call("vibus", "demo", "--out", "demo", "--spectrum-vertices", "300", *SHORT)
    call("vibus", "run", "demo/rooms", "--out", "run", "--points", "20", *SHORT)
    scan = next(folder.glob("demo/rooms/val/*.ply"))
    call("vibus", "predict", "run", scan, "--out", "labelled")
    assert (folder / "demo/run/report.html").exists() and (folder / "labelled" / scan.name).exists()
    assert json.loads((folder / "run/metrics.json").read_bytes())["miou"] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit by its git URL")
    parser.add_argument("--latest", action="store_true", help="do not pin the dependencies")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        requirement = f"git+{ROOT.as_uri()}" if arguments.git else str(build_wheel(folder))
        check(requirement, folder, pinned=not arguments.latest)
    print(f"{requirement} installs and runs")


if __name__ == "__main__":
    main()
