"""The plug-in in other people's builds: conda-forge's llama.cpp, and llama-cpp-python."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import random_model as models
from conftest import KVSKIM, LLAMA, PLUGIN, ROOT, TOKEN_BYTES, complete, refusal, run
from loopback import serve

APP = """
import json, sys
from llama_cpp import Llama
model = Llama(sys.argv[1], n_ctx=1024, verbose=False)
letters = {token: 100.0 for token in range(4 + ord("a"), 4 + ord("z") + 1)}
reply = model("abcdefghijk" * 70, max_tokens=12, temperature=0, logit_bias=letters)
model.load_state(model.save_state())
print(json.dumps([reply["choices"][0]["text"], getattr(sys, "customised", False)]))
"""


@pytest.fixture
def python(monkeypatch):
    """A real install if one is named, and otherwise the same package over our own libllama."""
    if "LLAMA_CPP_PYTHON" in os.environ:
        return os.environ["LLAMA_CPP_PYTHON"]
    bindings = Path(run(ROOT / "scripts" / "llama.sh", "source").stdout.strip()).with_name("python")
    if not bindings.is_dir():
        pytest.skip("only the pinned llama.cpp comes with llama-cpp-python")
    monkeypatch.setenv("PYTHONPATH", str(bindings))
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str((LLAMA / "llama-server").resolve().parent))
    return sys.executable


def test_conda_forges_server_runs_every_kind_of_policy(conda, random_model, tmp_path, archive):
    path = tmp_path / "stats.json"
    stock = [conda / "llama-server", "-m", random_model("tiny-text"), "-t", "1", "-c", "4096"]

    def reply(policy):
        command = [KVSKIM, "exec", "-p", policy, "--stats", path, "--", *stock] if policy else stock
        with serve(command) as server:
            return complete(server, 2000, 17)

    assert reply("dense") == reply(None)
    assert json.loads(path.read_text())["decode_tokens"] == 16
    for policy in ("skim", "pack", f"snapkv,budget=64,archive={archive}"):
        reply(policy)
        stats = json.loads(path.read_text())
        assert stats["sparse_steps"] == 2 * 16 and stats["bytes_read"] < stats["bytes_dense"]
        assert (stats["bytes_resident"] < 0.6 * 2000 * TOKEN_BYTES) == (policy != "skim")


@pytest.mark.parametrize("build", ["ours", "conda"])
def test_a_server_is_launched_by_variables_alone(request, build, random_model, monkeypatch):
    folder = LLAMA if build == "ours" else request.getfixturevalue("conda")
    monkeypatch.setenv("LD_PRELOAD", str(PLUGIN.with_name("kvskim") / "libkvskim-attach.so"))
    monkeypatch.setenv("KVSKIM_POLICY", "skim")
    command = [folder / "llama-server", "-m", random_model("tiny-text"), "-t", "1", "-c", "4096"]
    with serve(command) as server:
        complete(server, 1000, 17)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "and 16 decode tokens" in server.log.read_text()


def test_llama_cpp_python_works_with_its_default_arguments(python, random_model, tmp_path):
    path, app = tmp_path / "stats.json", [python, "-c", APP, random_model("tiny-text")]
    stock = run(*app).stdout
    assert run(KVSKIM, "exec", "--stats", path, "--", *app).stdout == stock
    assert json.loads(path.read_text())["decode_tokens"] >= 11
    run(KVSKIM, "exec", "-p", "pack", "--stats", path, "--", *app)
    assert json.loads(path.read_text())["sparse_steps"] >= 2 * 11
    assert "choose from ref" in refusal(KVSKIM, "exec", "--", *app, env={"KVSKIM_KERNELS": "mmx"})


def test_llama_cpp_python_loads_a_prompt_from_the_cache_folder_at_once(
    python, folder, random_model
):
    app = [
        python,
        "-c",
        APP.replace("n_ctx=1024", "n_ctx=1024, n_batch=128"),
        random_model("tiny-text"),
    ]
    stock = run(*app).stdout
    cold, warm = (run(*folder.exec(), *app) for _ in range(2))
    assert cold.stdout == warm.stdout == stock
    assert warm.stderr.count("from the cache folder") == warm.stderr.count("loaded 768 tokens") == 1


SAVES_BEFORE_SAMPLING = """
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], n_ctx=1024, verbose=False)
model.eval([10 + i * i % 199 for i in range(900)])
state, first = model.save_state(), model.sample(temp=0)
model.load_state(state)
model.n_tokens = 500
model.eval([20, 21])
print(first, model.sample(temp=0))
"""


def test_a_sliding_models_whole_state_is_whole_after_a_load(python, folder, random_model):
    app = [python, "-c", SAVES_BEFORE_SAMPLING, random_model("sliding")]
    stock = run(*app).stdout
    cold, warm = (run(*folder.exec(), *app) for _ in range(2))
    assert cold.stdout == warm.stdout == stock and "loaded 896 tokens" in warm.stderr


STATES = """
import ctypes, json, pickle, sys
import llama_cpp as low
folder, acts, *paths = sys.argv[1:]
PROMPT, results = [4 + i * 7 % 200 for i in range(90)], {}
def next_logits(model):
    model.n_tokens = len(PROMPT)
    model.eval([9])
    return low.llama_get_logits_ith(model.ctx, -1)[:260]
for number, path in enumerate(paths):
    model = low.Llama(path, n_ctx=256, verbose=False)
    context, name = model.ctx, f"{folder}/{number}"
    tokens, count = (low.llama_token * len(PROMPT))(*PROMPT), ctypes.c_size_t()
    if acts == "save":
        model.eval(PROMPT)
        sequence = (ctypes.c_uint8 * low.llama_state_seq_get_size(context, 0))()
        assert low.llama_state_seq_get_data(context, sequence, len(sequence), 0) == len(sequence)
        pickle.dump((model.save_state(), bytes(sequence)), open(name, "wb"))
        assert low.llama_state_save_file(context, f"{name}.all".encode(), tokens, len(tokens))
        assert low.llama_state_seq_save_file(context, f"{name}.one".encode(), 0, tokens, 90)
        results[path] = [next_logits(model)]
        continue
    state, sequence = pickle.load(open(name, "rb"))
    sequence = (ctypes.c_uint8 * len(sequence)).from_buffer_copy(sequence)
    out = tokens, len(tokens), ctypes.byref(count)
    results[path] = []
    for load in (
        lambda: model.load_state(state) is None,
        lambda: low.llama_state_seq_set_data(context, sequence, len(sequence), 0),
        lambda: low.llama_state_load_file(context, f"{name}.all".encode(), *out),
        lambda: low.llama_state_seq_load_file(context, f"{name}.one".encode(), 0, *out),
    ):
        low.llama_memory_clear(low.llama_get_memory(context), True)
        assert load()
        results[path].append(next_logits(model))
print(json.dumps(results))
"""


@pytest.mark.parametrize("saver", ["stock", "kvskim"])
def test_llama_cpp_pythons_saved_state_goes_both_ways(python, tmp_path, saver):
    shapes = ("tiny-text", "tiny-sliding", "tiny-deepseek", "tiny-kimi")
    paths = [tmp_path / f"{shape}.gguf" for shape in shapes]
    for shape, path in zip(shapes, paths, strict=True):
        models.write(replace(models.SHAPES[shape], vocabulary=260, tokenizer=True), path)

    def logits(acts, ours):
        command = [python, "-c", STATES, tmp_path, acts, *paths]
        return json.loads(run(*[KVSKIM, "exec", "--"][: 3 * ours], *command).stdout)

    saved, loaded = logits("save", saver == "kvskim"), logits("load", saver == "stock")
    for path, (wanted,) in saved.items():
        assert loaded[path] == [pytest.approx(wanted, abs=0.02)] * 4


EVERY_ARCHITECTURE = """
import ctypes, pathlib, sys
import llama_cpp as low
low.llama_backend_init()
silent = low.llama_log_callback(lambda *_: None)
low.llama_log_set(silent, None)
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.gguf")):
    model = low.llama_model_load_from_file(bytes(path), low.llama_model_default_params())
    options = low.llama_context_default_params()
    options.n_ctx, options.n_threads_batch, options.flash_attn_type = 256, 1, 0
    plain = not (low.llama_model_has_encoder(model) or low.llama_model_is_diffusion(model))
    if plain and low.llama_get_memory(context := low.llama_init_from_model(model, options)):
        saved = path.with_suffix(".state")
        if saved.exists():
            given = saved.read_bytes()
            state = (ctypes.c_uint8 * len(given)).from_buffer_copy(given)
            assert low.llama_state_set_data(context, state, len(state)) == len(state), path
        else:
            tokens = (low.llama_token * 20)(*range(20))
            low.llama_decode(context, low.llama_batch_get_one(tokens, len(tokens)))
        state = (ctypes.c_uint8 * low.llama_state_get_size(context))()
        low.llama_state_get_data(context, state, len(state))
        saved.write_bytes(state)
        low.llama_free(context)
    low.llama_model_free(model)
"""


def test_every_architectures_state_comes_back_as_stock_saved_it(python, tmp_path):
    def states(*prefix):
        run(*prefix, python, "-c", EVERY_ARCHITECTURE, tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.glob("*.state")}

    run(LLAMA / "test-llama-archs", "-s", "1", "-o", tmp_path)
    stock, ours = states(), states(KVSKIM, "exec", "--")
    for path in tmp_path.iterdir():
        path.unlink()
    assert len(stock) > 120 and not [name for name in stock if ours[name] != stock[name]]


def test_a_context_that_cannot_be_made_leaves_the_others_alone(python, random_model, tmp_path):
    app = """
import resource, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=1024, verbose=False)
model.eval(list(range(4, 260)) * 3)
huge = llama_cpp.llama_context_default_params()
huge.n_ctx = 1 << 20
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (400 << 20), -1))
assert not llama_cpp.llama_init_from_model(model.model, huge)
model.eval([5])
"""
    result = run(KVSKIM, "exec", "-p", "pack", "--", python, "-c", app, random_model("tiny-text"))
    assert "768 prompt and 1 decode tokens" in result.stderr


def test_a_users_own_sitecustomize_still_runs(python, random_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    folders = {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', tmp_path)}"}
    result = run(KVSKIM, "exec", "--", python, "-c", APP, random_model("tiny-text"), env=folders)
    assert json.loads(result.stdout)[1] and "decode tokens" in result.stderr


LOADER = """
#include <dlfcn.h>
int main(int argc, char **argv) {
    return !((void *(*)(void))dlsym(dlopen(argv[1], RTLD_NOW), "ggml_backend_init"))();
}
"""
HALVES_A_PARAMETER = """
typedef void *attend(void *, void *, void *, void *, void *, float, float, float);
void *ggml_flash_attn_ext(void *a, void *b, void *c, void *d, void *e, float s, float m, float z) {
    int *node = ((attend *)dlsym(RTLD_NEXT, "ggml_flash_attn_ext"))(a, b, c, d, e, s, m, z);
    last = (float *)node + 21;
    return node;
}
typedef int compute(void *, void *);
int ggml_backend_graph_compute(void *backend, void *graph) {
    int status = ((compute *)dlsym(RTLD_NEXT, "ggml_backend_graph_compute"))(backend, graph);
    last[PARAMETER] /= 2;
    return status;
}
"""


@pytest.fixture
def disguised(tmp_path):
    """A program that loads the plug-in, and whose own functions hide ggml's."""

    def build(source, libraries=("-lggml", "-lggml-base")):
        folder, program = (LLAMA / "llama-server").resolve().parent, tmp_path / "host"
        link = [f"-L{folder}", f"-Wl,-rpath,{folder},--no-as-needed", "-rdynamic", *libraries]
        text = f"{LOADER}\nstatic float *last;\n{source}"
        run("cc", "-D_GNU_SOURCE", "-xc", "-", "-o", program, *link, "-ldl", input=text)
        return [program, PLUGIN]

    return build


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('char *ggml_version(void) { return "0.9.11"; }', "(ggml 0.9.11): it is too old"),
        ("int *ggml_backend_dev_backend_reg() { static int v = 4; return &v; }", "another backend"),
        ("int *ggml_backend_dev_backend_reg() { static int v = 3; return &v; }", "backends are"),
        ('char *ggml_op_name(int op) { return "MOVED"; }', "lacks an operation"),
        ('char *ggml_get_name(void *tensor) { return ""; }', "tensors are laid out"),
        *[(HALVES_A_PARAMETER.replace("PARAMETER", i), "differ in a self-test") for i in "012"],
    ],
)
def test_a_host_that_it_cannot_prove_itself_in_is_refused_by_name(disguised, source, words):
    command = disguised(source)
    message = refusal(*command)
    assert f"cannot run in {command[0]}" in message and words in message


def test_any_later_version_is_taken_and_a_static_build_is_not(disguised):
    assert not run(*disguised('char *ggml_version(void) { return "9.9.9"; }')).stderr
    assert "linked statically" in refusal(*disguised("", libraries=()))
