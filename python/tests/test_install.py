"""The package as pip delivers it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, run

pytestmark = pytest.mark.once

PROGRAM = """
import importlib.resources, sys, numpy, kvskim
rows = numpy.ones((1, 3, 8), "float32")
assert kvskim.attend(rows, rows, 2 * rows).mean() == 2
assert (importlib.resources.files("kvskim") / "py.typed").is_file()
assert "torch" not in sys.modules and "transformers" not in sys.modules
print(kvskim.__file__, kvskim.__version__)
"""
OPENMP = """
import numpy, kvskim
rows = numpy.ones((1, 3, 8), "float32")
kvskim.attend(rows, rows, rows)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line})
"""


@pytest.fixture
def clone(tmp_path):
    """What would be committed now."""
    folder = tmp_path / "a clone"
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def test_a_wheel_from_a_git_url_works_with_the_checkout_gone(clone, tmp_path, monkeypatch):
    monkeypatch.delenv("KVSKIM_STRICT", raising=False)  # at -O0, GCC warns that it cannot unroll
    pip, target = [sys.executable, "-m", "pip"], tmp_path / "installed"
    # The other tests run on the optimised build, which takes several times as long.
    quickly = ["-Ccmake.define.KVSKIM_CUDA=OFF", "-Ccmake.define.CMAKE_C_FLAGS_RELEASE=-O0"]
    options = ["--no-deps", "--no-cache-dir"]
    run(*pip, "wheel", *options, *quickly, "-w", tmp_path, f"git+{clone.as_uri()}")
    (wheel,) = tmp_path.glob("kvskim-*-py3-none-*.whl")
    audit = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    assert audit["overall_tag"].startswith("manylinux_") and not audit["external_libs"], audit
    run(*pip, "install", *options, "--target", target, wheel)
    shutil.rmtree(clone)
    environment = os.environ | {"PYTHONPATH": str(target)}
    path, version = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=environment).split()
    assert path.startswith(str(target))
    assert f'#define KVS_VERSION "{version}"' in (ROOT / "include" / "kvskim.h").read_text()
    for first, folder in (("", str(target)), ("import torch", os.path.dirname(torch.__file__))):
        (runtime,) = run(sys.executable, "-c", first + OPENMP, env=environment).split()
        assert runtime.startswith(folder)

    command = target / "bin" / "kvskim"
    assert run(command, "--version", env=environment).split() == ["kvskim", version]
    assert run(command, "bench", "--help", env=environment).startswith("usage: kvskim bench")
    script = 'yes | head -1; test -f "$(dirname "${LD_PRELOAD##*:}")/../libggml-kvskim.so" && '
    script += 'grep -o "libkvskim-[a-z]*" /proc/self/maps | sort -u; exit 7'

    def outcome(*words):
        result = subprocess.run([command, *words], env=environment, capture_output=True, text=True)
        return result.returncode, result.stdout.split(), result.stderr

    assert outcome("exec", "--cache-dir", tmp_path / "folder", "--", "sh", "-c", script) == (
        7,
        ["y", "libkvskim-attach", "libkvskim-disk"],
        "",
    )
    status, _, message = outcome("ask")
    assert status == 2 and "ask needs" in message
