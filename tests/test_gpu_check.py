"""`make gpu-check` with stand-ins for a GPU machine's programs."""

import os
import subprocess

import pytest
from conftest import ROOT

TESTS = "check/tests/cuda/test_gpu"
PROGRAMS = {
    "bin/nvidia-smi": "echo 'Some GPU, 580.1, 9.0'",
    "bin/cmake": 'echo "$@"',
    "bin/compute-sanitizer": '[ "$2" != racecheck ] || { echo a hazard; exit 1; }',
    "bin/python3": 'case "$*" in *bench_*) echo "$* 12 us" ;; *_version*) $VERSION_CHECK ;; '
    "-c*) ;; *) exec $PYTEST_DOES ;; esac",
    TESTS: "case $1 in --list) echo first graph_replay ;; first) echo wrong; exit 6 ;; esac",
    "check/lib/libkvskim.so": "",
}


@pytest.fixture
def check(tmp_path):
    def run(changes=None, **settings):
        for name, body in (PROGRAMS | (changes or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        paths = {
            "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
            "CHECK_FOLDER": f"{tmp_path}/check",
            "CHECK_KIT": f"{tmp_path}/kit",
        }
        result = subprocess.run(
            [ROOT / "scripts/gpu_check.sh"],
            env=os.environ | paths | settings,
            capture_output=True,
            timeout=60,
        )
        return result.returncode, (tmp_path / "check/report.md").read_text()

    return run


def test_it_goes_on_past_failures_and_a_hang_and_reports_all(check):
    status, report = check(CHECK_SECONDS="20", PYTEST_DOES="sleep 100", VERSION_CHECK="false")
    assert status == 1
    for words in (
        "Some GPU",
        "| correctness first | FAILED (6) |",
        "| correctness graph_replay | passed |",
        "| racecheck first | FAILED (1) |",
        "| synccheck graph_replay | passed |",
        "| python | OUT OF TIME |",
        "| transformers | NOT RUN |",
        "    wrong",
        "    a hazard",
        "bench_gpu.py 12 us",
        "bench_threads.py 12 us",
    ):
        assert words in report


def test_it_passes_only_if_no_part_fails(check):
    sound = {"bin/compute-sanitizer": "", TESTS: "echo first"}
    assert check(sound, PYTEST_DOES="true")[0] == 0
    status, report = check(sound | {"bin/cmake": "echo no nvcc; exit 1"})
    assert status == 1 and "    no nvcc" in report


@pytest.mark.parametrize(
    "sanitizer", ["exit 127", "echo '===== Error: Device not supported.'; exit 1"]
)
def test_what_a_bare_machine_cannot_run_is_not_a_failure(check, tmp_path, sanitizer):
    bare = {"bin/compute-sanitizer": sanitizer, TESTS: "echo first", "kit/rows": ""}
    status, report = check(bare, PYTEST_DOES="true", VERSION_CHECK="false")
    assert status == 0 and "FAILED" not in report and f"--rows {tmp_path}/kit/rows" in report
    assert "| memcheck first | NOT RUN |" in report and "| transformers | NOT RUN |" in report
    status, report = check(bare | {TESTS: "echo there is no GPU; exit 77"})
    assert status == 1 and "| list | NOT RUN |" in report, "nothing was tested"
