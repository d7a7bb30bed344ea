"""`kvskim exec` before wrappers, and before programs that are not llama.cpp."""

import ast
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import BUILD, KVSKIM, LLAMA, run

PYTHON_FOLDER = BUILD / "lib" / "kvskim" / "python"
CLOSES_FILES = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
# It can still read the build, wherever that lies.
NOBODY = [
    "setpriv",
    "--reuid=65534",
    "--inh-caps=+dac_read_search",
    "--ambient-caps=+dac_read_search",
]
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")


@pytest.fixture(params=["plain", "with space"])
def kvskim(request, tmp_path):
    if request.param == "plain":
        return KVSKIM
    for folder in ("bin", "lib"):
        shutil.copytree(BUILD / folder, tmp_path / request.param / folder, symlinks=True)
    return tmp_path / request.param / "bin" / "kvskim"


@pytest.mark.parametrize(
    "launcher",
    [["env", "LD_LIBRARY_PATH=/nowhere"], CLOSES_FILES, pytest.param(NOBODY, marks=as_root)],
)
def test_the_plug_in_loads_and_counts_behind_a_launcher(kvskim, bench, tmp_path, launcher):
    links = set(Path("/tmp").glob("kvskim-*/lib"))
    run(kvskim, "exec", "--stats", tmp_path / "stats", "--", *launcher, *bench)
    assert json.loads((tmp_path / "stats").read_text())["decode_tokens"] == 9
    assert set(Path("/tmp").glob("kvskim-*/lib")) <= links


@as_root
def test_a_program_that_cannot_reach_the_counters_logs_its_own(bench):
    result = run(KVSKIM, "exec", "--", *CLOSES_FILES, *NOBODY, *bench)
    assert "leaves this process out" in result.stderr and "9 decode tokens" in result.stderr


@pytest.mark.parametrize(
    "command", [[LLAMA / "llama-server", "--version"], [LLAMA / "llama-server", "--help"], ["true"]]
)
def test_a_program_that_loads_no_model_keeps_its_output_and_status(command):
    alone, ours = run(*command), run(KVSKIM, "exec", "--", *command)
    assert ours.stdout == alone.stdout
    assert ours.stderr.splitlines()[-1] == f"kvskim: no model in {command[0]} reported to kvskim"


def test_the_program_gets_the_cores_and_signals_that_exec_did():
    command = ["grep", "-E", "^(Cpus_allowed|SigBlk|SigIgn)", "/proc/self/status"]
    ours = run(KVSKIM, "exec", "--", *command, env={"OMP_PROC_BIND": "true"})
    assert ours.stdout == run(*command).stdout


@pytest.fixture
def compiled(tmp_path):
    def build(source, *options, name="program"):
        run("cc", "-xc", "-", "-o", tmp_path / name, *options, input=source)
        return tmp_path / name

    return build


@pytest.mark.parametrize(
    ("launcher", "defaults"),
    [
        (["env", "ASAN_OPTIONS=detect_leaks=0"], ""),
        ([], 'char *__asan_default_options() { return ""; }'),
    ],
)
def test_a_program_built_with_asan_runs(compiled, launcher, defaults):
    program = compiled(defaults + "int main(void) { return 5; }", "-fsanitize=address")
    run(KVSKIM, "exec", "--", *launcher, program, status=5)


CHAINS_HANDLERS = """
#include <signal.h>
#include <stdlib.h>
static void (*before)(int);
static void first(int number) { _Exit(number == SIGTERM ? 5 : 6); }
static void second(int number) { before == first ? before(number) : _Exit(7); }
int main(void) {
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = first}, 0);
    before = signal(SIGTERM, second);
    return raise(SIGTERM);
}
"""


@pytest.mark.parametrize("dialect", [["-std=gnu11"], ["-std=c11", "-D_POSIX_C_SOURCE=200809L"]])
@pytest.mark.parametrize("launcher", [[], ["sh", "-c", '"$0"; exit $?']])
def test_a_signal_handler_can_call_the_one_before_it(compiled, launcher, dialect):
    run(KVSKIM, "exec", "--", *launcher, compiled(CHAINS_HANDLERS, *dialect), status=5)


def test_only_a_static_llama_cpp_is_handed_the_plug_in(compiled):
    source = '#include <stdlib.h>\nint main(void) { return !getenv("GGML_BACKEND_PATH"); }'
    run(KVSKIM, "exec", "--", compiled(source, name="llama-server"), status=0)
    run(KVSKIM, "exec", "--", compiled(source, name="whisper-cli"), status=1)


def test_an_old_python_can_run_our_sitecustomize_and_loads_no_more():
    path = PYTHON_FOLDER / "sitecustomize.py"
    assert "__future__" not in ast.dump(ast.parse(path.read_text(), feature_version=(3, 4)))
    script = f"""
import os, sys
sys.version_info = (3, 6, 15)
sys.path.insert(0, {str(PYTHON_FOLDER)!r})
before = set(sys.modules)
import sitecustomize
ours = [name for name in set(sys.modules) - before if "kvskim" in name]
print(ours, {str(PYTHON_FOLDER)!r} in sys.path)
"""
    assert run(sys.executable, "-S", "-c", script).stdout == "[] False\n"


def test_a_private_library_with_its_own_llama_cpp_runs_as_it_would_alone(tmp_path):
    source = """
    void *llama_get_memory(void *context) { return context; }
    _Bool llama_memory_seq_rm(void *memory, int id, int first, int end) { return first == 5; }
    int call(void) { return 7 * llama_memory_seq_rm(llama_get_memory(0), 0, 5, -1); }
    """
    run("cc", "-xc", "-", "-shared", "-fPIC", "-o", tmp_path / "binding.so", input=source)
    script = f"import ctypes; print(ctypes.CDLL('{tmp_path}/binding.so').call())"
    assert run(KVSKIM, "exec", "--", sys.executable, "-c", script).stdout == "7\n"
