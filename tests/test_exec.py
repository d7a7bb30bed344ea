import json
import os
import signal
import subprocess
from itertools import takewhile

import pytest
from conftest import KVSKIM, LLAMA, PLUGIN, ROOT, refusal, run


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
    assert "policy dense and ref kernels" in result.stderr
    assert result.stderr.count("kvskim: dense: 0 prompt and 9 decode tokens") == 1


def test_the_variable_names_the_policy_unless_the_option_does(bench):
    def policy(variable, *option):
        result = run(KVSKIM, "exec", *option, "--", *bench, env={"KVSKIM_POLICY": variable})
        (line,) = [line for line in result.stderr.splitlines() if "decode tokens" in line]
        return line.split(": ")[1]

    assert (policy("auto"), policy(""), policy("auto", "-p", "dense")) == ("auto", "dense", "dense")


@pytest.mark.parametrize(
    ("keys", "values"), [("f16", "f16"), ("bf16", "bf16"), ("f16", "q8_0"), ("q8_0", "q8_0")]
)
def test_auto_packs_a_cache_of_16_bits_and_says_what_it_saves(bench, keys, values):
    options = ["-d", "2000", "-ctk", keys, "-ctv", values]
    log = run(KVSKIM, "exec", "-p", "auto", "--", *bench, *options).stderr
    assert ("0.8 MB resident where stock holds 2.1 MB" in log) == values.endswith("f16"), log
    assert ("where stock holds" in log) == values.endswith("f16")


def test_a_policy_that_cannot_apply_says_so_at_once(bench):
    result = run(KVSKIM, "exec", "-p", "auto", "--", *bench, "-d", "4200", "-ctk", "q4_0")
    assert result.stderr.count("auto does not apply to some steps") == 1
    assert "16 no_index" in result.stderr.splitlines()[-2]
    assert "auto acted on prompts alone" in result.stderr.splitlines()[-1]


def test_a_policy_that_never_acted_says_so_and_how_to_measure_it(random_model):
    def log(policy, *options):
        command = [LLAMA / "llama-perplexity", "-m", random_model("tiny-text"), "-t", "1"]
        command += ["-f", ROOT / "examples" / "letters.txt", "--chunks", "1", "-b", "512"]
        return run(KVSKIM, "exec", "-p", policy, "--", *command, *options).stderr

    last = log("snapkv,budget=32").splitlines()[-1]
    assert "never acted, so these results are dense's" in last and "`-ub 1`" in last
    assert "acted" not in log("snapkv,budget=32", "-ub", "1") + log("dense")


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        (["-ctk", "q5_0", "-ctv", "q5_0"], "forwarded_nodes"),
        (["-d", "300", "-ctk", "q8_0"], "sparse_steps"),
        (["-d", "300", "-ctk", "f8_e4m3", "-ctv", "f8_e4m3"], "sparse_steps"),
    ],
)
def test_other_cache_types_run(bench, tmp_path, options, counter):
    path = tmp_path / "stats.json"
    run(KVSKIM, "exec", "-p", "quest,budget=1", "--stats", path, "--", *bench, *options)
    assert json.loads(path.read_text())[counter] >= 16


@pytest.mark.parametrize("options", [["-fa", "off"], ["-ngl", "0", "-fa", "off"]])
def test_a_run_that_would_bypass_the_plug_in_never_starts(bench, options):
    result = run(KVSKIM, "exec", "--", *bench, *options, status=1)
    assert "cannot pass through the plug-in" in result.stderr and "tg8" not in result.stdout


def test_stats_replace_only_stats(bench, tmp_path, random_model):
    model, link, path = random_model("tiny"), tmp_path / "link", tmp_path / "stats.json"
    weights = model.read_bytes()
    link.symlink_to(model)
    path.write_text('{"architectures": []}')
    for other in (model, link, path):
        assert "would overwrite" in refusal(
            KVSKIM, "exec", "--stats", other, "--", *bench, status=2
        )
    assert model.read_bytes() == weights
    path.write_text("")
    for _ in range(2):
        run(KVSKIM, "exec", "--stats", path, "--", *bench)
    assert '"bytes_read"' in run(KVSKIM, "exec", "--stats", "/dev/stdout", "--", *bench).stdout


def test_sigusr1_writes_the_counters_to_a_pipe_and_spares_the_program(bench):
    def next_report():
        lines = iter(pipe.readline, "}\n")
        return json.loads("".join(takewhile(bool, lines)) + "}")

    reading, writing = os.pipe()
    script = 'for turn in 1 2; do "$@" >/dev/null; echo done; read line; done'
    command = [KVSKIM, "exec", "-p", "quest,keep=0.5", "--stats", f"/dev/fd/{writing}", "--"]
    command += ["sh", "-c", script, "sh", *bench, "-d", "600"]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, pass_fds=[writing], **streams) as running, open(reading) as pipe:
        os.close(writing)
        for turn in (1, 2):
            assert running.stdout.readline() == b"done\n"
            running.send_signal(signal.SIGUSR1)
            stats = next_report()
            assert stats["prompt_tokens"] == 600 * turn and stats["bytes_summarized"] > 0
            running.stdin.write(b"\n")
        assert next_report()["prompt_tokens"] == 1200 and not pipe.read()
    assert running.returncode == 0


def test_a_last_write_that_fails_keeps_the_programs_status(tmp_path):
    (tmp_path / "gone").mkdir()
    script = ["sh", "-c", 'rm -r "$0"; exit 7', tmp_path / "gone"]
    stats = ["--stats", tmp_path / "gone" / "stats.json"]
    assert "cannot write" in refusal(KVSKIM, "exec", *stats, "--", *script, status=7)


def test_the_status_is_the_programs_if_it_can_be_run():
    assert "cannot run no-such-program" in refusal(KVSKIM, "exec", "--", "no-such-program")
    run(KVSKIM, "exec", "--", "sh", "-c", "exit 7", status=7)


def test_wrong_settings_stop_before_the_program_runs(bench, tmp_path):
    assert "choose from" in refusal(KVSKIM, "exec", "-p", "best", "--", *bench, status=2)
    assert "needs a program" in refusal(KVSKIM, "exec", status=2)
    assert "cannot write" in refusal(KVSKIM, "exec", "--stats", tmp_path / "no/such", "--", *bench)
    soon = {"KVSKIM_LOG_SECONDS": "soon"}
    assert "number of seconds" in refusal(KVSKIM, "exec", "--", *bench, status=2, env=soon)
    by_hand = {"GGML_BACKEND_PATH": str(PLUGIN)}
    assert "choose from" in refusal(*bench, env={**by_hand, "KVSKIM_POLICY": "best"})
    assert "choose from ref" in refusal(*bench, env={**by_hand, "KVSKIM_KERNELS": "mmx"})


def test_help_names_the_usual_policies_and_a_typo_gets_the_nearest():
    lines = run(KVSKIM, "exec", "--help").stdout.splitlines()
    assert {"dense", "auto"} <= {line.split()[0] for line in lines if line}
    assert "did you mean auto?" in refusal(KVSKIM, "exec", "-p", "atuo", "--", "true", status=2)


def test_each_signal_reaches_the_program():
    script = """trap 'trap "exit 9" TERM; echo again' TERM; echo ready
        for i in $(seq 200); do sleep 0.1; done"""
    with subprocess.Popen(
        [KVSKIM, "exec", "--", "sh", "-c", script], stdout=subprocess.PIPE
    ) as running:
        for line in (b"ready\n", b"again\n"):
            assert running.stdout.readline() == line
            running.send_signal(signal.SIGTERM)
        assert running.wait(timeout=30) == 9


def test_bench_opens_with_the_speed_of_dense_and_auto():
    command = [KVSKIM, "bench", "--depth", "512", "--heads", "1", "--width", "32", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        opening = [running.stdout.readline() for _ in range(8)]
        running.kill()
    assert [line.split()[0] for line in opening[3:6]] == ["policy", "dense", "auto"]
    assert "times as fast as dense" in opening[6]


def test_bench_reports_shares_of_the_machine():
    shape = ["--depth", "2048", "--heads", "2", "--width", "32"]
    report = json.loads(run(KVSKIM, "bench", "--json", *shape).stdout)
    assert report["stream_gb_per_s"] > 0 and report["peak_gflop_per_s"] > 0
    dense, auto = report["overview"]
    assert (dense["policy"], auto["policy"]) == ("dense", "auto")
    assert dense["cache_mb"] == pytest.approx(32 * 2048 * 2 * 2 * 32 * 2 / 1e6)
    assert dense["cache_mb"] / 4 < auto["cache_mb"] < dense["cache_mb"] / 2
    for row in (dense, auto):
        assert row["prompt_tokens_per_s"] > 0 and row["decode_tokens_per_s"] > 0
    assert all(row["bandwidth_share"] > 0 and row["peak_share"] > 0 for row in report["results"])
    assert [row["heads"] for row in report["mla"] if row["peak_share"] > 0] == [16, 32, 64, 128]
    assert [row["peak_share"] > 0 for row in report["weights"]] == [True] * 7
    moira = next(row for row in report["results"] if row["policy"].startswith("moira"))
    assert 0.25 < moira["read_share"] < 0.32
    certified = [row["read_share"] for row in report["skim"] if "=0.2" in row["policy"]]
    assert max(certified) >= 1 and min(certified) < 0.6
