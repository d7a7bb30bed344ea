"""The package as pip delivers it, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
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
    run(*pip, "install", *options, "--target", target, wheel)
    shutil.rmtree(clone)
    environment = os.environ | {"PYTHONPATH": str(target)}
    path, version = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=environment).split()
    assert path.startswith(str(target))
    assert f'#define KVS_VERSION "{version}"' in (ROOT / "include" / "kvskim.h").read_text()

    command = target / "bin" / "kvskim"
    assert run(command, "--version", env=environment).split() == ["kvskim", version]
    script = "yes | head -1; "
    script += (
        'test -f "${LD_PRELOAD%/*}/../libggml-kvskim.so" && grep -c attach /proc/self/maps; exit 7'
    )
    for words, status, message in (
        (["exec", "--", "sh", "-c", script], 7, ""),
        (["ask"], 1, "make install"),
    ):
        result = subprocess.run([command, *words], env=environment, capture_output=True, text=True)
        assert result.returncode == status and message in result.stderr
        assert message or (int(result.stdout.split()[1]) > 0 and not result.stderr)
