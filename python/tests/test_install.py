"""The package as pip delivers it, away from the checkout."""

import os
import shutil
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


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_it_works_with_the_checkout_gone(source, clone, tmp_path):
    pip, target = [sys.executable, "-m", "pip"], tmp_path / "installed"
    given = f"git+{clone.as_uri()}"
    if source == "wheel":
        options = ["--no-deps", "--no-cache-dir", "-Ccmake.define.KVSKIM_CUDA=OFF"]
        run(*pip, "wheel", *options, "-w", tmp_path, clone)
        (given,) = tmp_path.glob("kvskim-*-py3-none-*.whl")
    run(*pip, "install", "--no-deps", "--no-cache-dir", "--target", target, given)
    shutil.rmtree(clone)
    environment = os.environ | {"PYTHONPATH": str(target)}
    path, version = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=environment).split()
    assert path.startswith(str(target))
    assert f'#define KVS_VERSION "{version}"' in (ROOT / "include" / "kvskim.h").read_text()
