"""Whatever threads a build has, kvskim works on those, where they are, and starts none."""

import json
import os
from pathlib import Path

import pytest
from conftest import KVSKIM, LLAMA, ROOT, complete, run
from loopback import serve

CPUS = sorted(os.sched_getaffinity(0))
PINNED = ["-C", f"{sum(1 << cpu for cpu in CPUS[:2]):x}", "--cpu-strict", "1"]


@pytest.fixture(params=["GNU's OpenMP", "no OpenMP", "LLVM's OpenMP"])
def server(request):
    if request.param == "LLVM's OpenMP":
        return [request.getfixturevalue("conda") / "llama-server"]
    if request.param == "GNU's OpenMP":
        return [LLAMA / "llama-server"]
    built = run(ROOT / "scripts/llama.sh", "build", "ggml-cpu", env={"KVSKIM_NO_OPENMP": "1"})
    return ["env", f"LD_LIBRARY_PATH={built.stdout.strip()}", LLAMA / "llama-server"]


def affinities(process):
    threads = Path(f"/proc/{process}/task").iterdir()
    return sorted(sorted(os.sched_getaffinity(int(thread.name))) for thread in threads)


@pytest.mark.parametrize(
    ("options", "variables"), [([], {}), (PINNED, {}), ([], {"OMP_PROC_BIND": "true"})]
)
def test_threads_and_tokens_are_stocks(
    server, random_model, tmp_path, monkeypatch, options, variables
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = [*server, "-m", random_model("tiny-text"), "-t", "2", "-c", "2048", *options]
    with serve(command) as stock:
        wanted = complete(stock, 1500, 9), affinities(stock.process.pid)
    with serve([KVSKIM, "exec", "--stats", tmp_path / "stats", "--", *command]) as ours:
        assert (complete(ours, 1500, 9), affinities(ours.child())) == wanted
    assert json.loads((tmp_path / "stats").read_text())["decode_tokens"] == 8
