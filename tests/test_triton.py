"""The Triton engine without a GPU: its kernels in the interpreter, and compiled for each card."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from conftest import ROOT, require

from vibus.sparse import engines
from vibus.sparse.engines import Backend


def run_python(*arguments, interpret):
    """Triton reads TRITON_INTERPRET when it is imported, so each mode needs a process."""
    require(find_spec("triton"), "Triton is not installed")
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_kernels_match_independent_answers_in_the_interpreter():
    run_python("-m", "pytest", "tests/interpreted_triton.py", interpret=True)


@pytest.mark.parametrize("arch", [75, 80, 86, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(arch):
    compiled = json.loads(run_python("tests/compile_triton.py", str(arch), interpret=False))
    expected_names = {
        f"{path.stem}.{name}"
        for path in ROOT.glob("vibus/sparse/triton_*.py")
        for name in re.findall(r"@triton.jit.*\ndef (\w+_kernel)\(", path.read_text("utf-8"))
    }
    assert {kernel["name"] for kernel in compiled} == expected_names
    for kernel in compiled:
        assert kernel["bytes"] > 0 and kernel["shared_memory"] <= kernel["limit"], kernel
        if kernel["name"].startswith("triton_engine.") and arch >= 80:
            assert kernel["tensor_cores"], kernel


@pytest.mark.parametrize(("error", "expected"), [(None, "triton"), ("no C compiler", "torch")])
def test_triton_is_the_default_on_cuda_wherever_it_loads(monkeypatch, error, expected):
    monkeypatch.setattr(engines, "find_triton_error", lambda: error)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    backend = Backend(precision="float32")
    assert backend.engine_on(backend.device) == expected
    assert ("no C compiler" in str(backend)) == bool(error)


def test_the_cuda_suite_passes_in_the_interpreter_without_other_libraries():
    printed = run_python("benchmarks/gpu.py", "--rehearse", interpret=True)
    result = json.loads(printed.splitlines()[-1])
    assert "layers: triton, float32" in result["passed"]
    assert not result["failed"] and not result["skipped"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_suite_passes_on_a_gpu():
    printed = run_python("benchmarks/gpu.py", "--parts", "checks", "recipes", interpret=False)
    result = json.loads(printed.splitlines()[-1])
    assert not result["failed"] and not result["skipped"]
