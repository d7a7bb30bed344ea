import json
import signal
import subprocess

import pytest
from conftest import KVSKIM, LLAMA, PLUGIN, refusal, run


@pytest.fixture
def bench(random_model):
    return [LLAMA / "llama-bench", "-m", random_model("tiny"), "-p", "0", "-n", "8", "-r", "1"]


def test_stats_count_what_ran_even_behind_a_shell(bench, tmp_path):
    path = tmp_path / "stats.json"
    wrapped = ["sh", "-c", '"$@"; true', "sh", *bench, "-d", "600"]
    result = run(KVSKIM, "exec", "-p", "quest,keep=0.5", "--stats", path, "--", *wrapped)
    stats = json.loads(path.read_text())
    assert stats["sparse_steps"] == 2 * 8 and stats["prompt_queries"] == 2 * 600
    assert stats["bytes_resident"] == 608 * 2 * 2 * 2 * 64 * 2
    assert stats["fallbacks"] == {"short": 2}, "llama-bench's warm-up token"
    assert result.stderr.count("kvskim: active, with policy quest,keep=0.5") == 1


def test_the_plug_in_works_without_exec(bench):
    result = run(*bench, env={"GGML_BACKEND_PATH": str(PLUGIN), "KVSKIM_KERNELS": "ref"})
    assert "policy auto and ref kernels" in result.stderr


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        (["-ctk", "q5_0", "-ctv", "q5_0"], "forwarded_nodes"),
        (["-d", "300", "-ctk", "q8_0"], "sparse_steps"),
    ],
)
def test_other_cache_types_run(bench, tmp_path, options, counter):
    path = tmp_path / "stats.json"
    run(KVSKIM, "exec", "-p", "quest,budget=1", "--stats", path, "--", *bench, *options)
    assert json.loads(path.read_text())[counter] >= 16


@pytest.mark.parametrize("options", [["-fa", "off"], ["-ngl", "0", "-fa", "off"], ["-dev", "none"]])
def test_a_run_that_bypasses_the_plug_in_fails(bench, options):
    result = run(KVSKIM, "exec", "--", *bench, *options, status=1)
    assert "the plug-in" in result.stderr.splitlines()[-1]


def test_programs_that_do_not_use_it_fail():
    assert "never used the plug-in" in refusal(KVSKIM, "exec", "--", "true")
    assert "cannot run no-such-program" in refusal(KVSKIM, "exec", "--", "no-such-program")
    run(KVSKIM, "exec", "--", "sh", "-c", "exit 7", status=7)


def test_wrong_settings_stop_before_the_program_runs(bench, tmp_path):
    assert "choose from" in refusal(KVSKIM, "exec", "-p", "best", "--", *bench, status=2)
    assert "needs a program" in refusal(KVSKIM, "exec", status=2)
    assert "cannot write" in refusal(KVSKIM, "exec", "--stats", tmp_path / "no/such", "--", *bench)
    by_hand = {"GGML_BACKEND_PATH": str(PLUGIN)}
    assert "choose from" in refusal(*bench, env={**by_hand, "KVSKIM_POLICY": "best"})
    assert "choose from ref" in refusal(*bench, env={**by_hand, "KVSKIM_KERNELS": "mmx"})


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('const char *ggml_version(void) { return "9.9.9"; }', "this program has ggml 9.9.9"),
        ('const char *ggml_commit(void) { return "abc1234"; }', "make build LLAMA_DIR=PATH"),
        ('const char *ggml_op_name(int op) { return "MOVED"; }', "another build of"),
        ("int ggml_backend_dev_type(void *device) { return 1; }", "off the GPU"),
    ],
)
def test_another_host_is_refused(bench, tmp_path, source, words):
    """A preloaded library makes the pinned llama.cpp answer as another would."""
    disguise = tmp_path / "disguise.so"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", disguise, input=source)
    assert words in refusal(KVSKIM, "exec", "--", *bench, env={"LD_PRELOAD": str(disguise)})


def test_a_signal_reaches_the_program():
    script = "trap 'exit 9' TERM; echo ready; for i in $(seq 100); do sleep 0.1; done"
    with subprocess.Popen(
        [KVSKIM, "exec", "--", "sh", "-c", script], stdout=subprocess.PIPE
    ) as running:
        assert running.stdout.readline() == b"ready\n"
        running.send_signal(signal.SIGTERM)
        assert running.wait(timeout=20) == 9


@pytest.mark.sanitize
def test_bench_reports_shares_of_the_machine():
    shape = ["--depth", "2048", "--heads", "2", "--width", "32"]
    report = json.loads(run(KVSKIM, "bench", "--json", *shape).stdout)
    assert report["stream_gb_per_s"] > 0 and report["peak_gflop_per_s"] > 0
    assert all(row["bandwidth_share"] > 0 and row["peak_share"] > 0 for row in report["results"])
    assert [row["heads"] for row in report["mla"] if row["peak_share"] > 0] == [16, 32, 64, 128]
    moira = next(row for row in report["results"] if row["policy"].startswith("moira"))
    assert 0.25 < moira["read_share"] < 0.32
    certified = [row["read_share"] for row in report["skim"] if "=0.2" in row["policy"]]
    assert max(certified) >= 1 and min(certified) < 0.6
