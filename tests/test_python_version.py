"""The required Python version, and the script that selects an interpreter for `make`."""

import shutil
import subprocess
import sys
from configparser import ConfigParser

import pytest
from conftest import ROOT

CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def project_directory(tmp_path):
    """A project that requires the running Python version, with only `cat` on its PATH."""
    (tmp_path / ".python-version").write_text(f"{CURRENT_VERSION}\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cat").symlink_to(shutil.which("cat"))
    return tmp_path


def write_shell_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def create_venv(project_directory, interpreter=""):
    return subprocess.run(
        ["/bin/sh", ROOT / "scripts/create_venv.sh", ".venv", interpreter],
        cwd=project_directory,
        env={"PATH": str(project_directory / "bin")},
        capture_output=True,
        text=True,
    )


def test_package_metadata_requires_the_version_in_python_version():
    major, minor = map(int, (ROOT / ".python-version").read_text().split("."))
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", encoding="utf-8")
    assert parser["DEFAULT"]["python_requires"] == f">={major}.{minor},<{major}.{minor + 1}"


def test_missing_interpreter_error_gives_installation_commands(project_directory):
    write_shell_script(project_directory / "bin/python3", "echo 3.99")
    # A pyenv shim whose version is not installed exits with status 127.
    write_shell_script(project_directory / f"bin/python{CURRENT_VERSION}", "exit 127")
    result = create_venv(project_directory)
    assert result.returncode == 1
    assert f"uv python install {CURRENT_VERSION}" in result.stderr
    assert not (project_directory / ".venv").exists()


def test_explicit_interpreter_of_another_version_is_rejected(project_directory):
    write_shell_script(project_directory / "bin/python3", "echo 3.99")
    result = create_venv(project_directory, "python3")
    assert result.returncode == 1
    assert f"PYTHON=python3 is not a Python {CURRENT_VERSION}" in result.stderr


def test_venv_is_recreated_only_if_its_version_differs(project_directory):
    write_shell_script(project_directory / "bin/python3", "echo 3.99")
    write_shell_script(
        project_directory / f"bin/python{CURRENT_VERSION}", f'exec "{sys.executable}" "$@"'
    )
    write_shell_script(project_directory / ".venv/bin/python", "echo 3.11")
    marker_path = project_directory / ".venv/installed"
    marker_path.touch()
    result = create_venv(project_directory)
    assert result.returncode == 0, result.stderr
    assert not marker_path.exists()
    assert f"version = {CURRENT_VERSION}." in (project_directory / ".venv/pyvenv.cfg").read_text()

    marker_path.touch()
    assert create_venv(project_directory).returncode == 0
    assert marker_path.exists()
