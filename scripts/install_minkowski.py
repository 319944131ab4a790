"""Build MinkowskiEngine for the CPU from PyPI's source package, and install it beside this Python.

`pip install MinkowskiEngine` fails, because its setup.py needs flags that pip cannot pass.
The build needs a C++ compiler and OpenBLAS headers (Debian: g++ and libopenblas-dev).
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import pooch

SOURCE = (
    "https://files.pythonhosted.org/packages/21/5c/"
    "c543c4bc5fbe73ac3e38465b3da4f24a61f7a4ac5baec867e582e94aa551/MinkowskiEngine-0.5.4.tar.gz"
)
SHA256 = "b1879c00d0b0b1d30ba622cce239886a7e3c78ee9da1064cdfe2f64c2ab15f94"


def build_wheel(wheels: Path) -> None:
    with TemporaryDirectory() as scratch:
        with tarfile.open(pooch.retrieve(SOURCE, SHA256, path=scratch)) as archive:
            archive.extractall(scratch, filter="data")
        source = Path(scratch, "MinkowskiEngine-0.5.4")
        # Its setup.py runs the `pip` on PATH, and torch looks there for ninja.
        path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, "setup.py", "bdist_wheel", "--cpu_only", "--blas=openblas"]
        subprocess.run(command, cwd=source, env=os.environ | {"PATH": path}, check=True)
        shutil.copytree(source / "dist", wheels, dirs_exist_ok=True)


def main() -> None:
    # The extension only loads with the Python and the torch that it was built against.
    build = f"{sys.implementation.cache_tag}-torch{version('torch')}"
    wheels = pooch.os_cache("vibus") / "minkowski" / build
    if not any(wheels.glob("*.whl")):
        build_wheel(wheels)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", *wheels.glob("*.whl")]
    subprocess.run(install, check=True)


if __name__ == "__main__":
    main()
