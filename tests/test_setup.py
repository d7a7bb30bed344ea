"""Installing, and fetching models."""

import json
import re
import shlex
from pathlib import Path

import fetch_model
import pytest
from conftest import BUILD, LLAMA, ROOT, complete, refusal, run
from huggingface_hub.errors import HfHubHTTPError
from loopback import serve


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("installed") / "with space"
    run("cmake", "--install", BUILD, "--prefix", path)
    return path


def test_the_example_builds_with_pkg_config(prefix, tmp_path):
    search = {"PKG_CONFIG_PATH": str(prefix / "lib" / "pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "kvskim", env=search).stdout)
    run("cc", ROOT / "examples" / "paged_cache.c", *flags, "-lm", "-o", tmp_path / "example")
    result = run(tmp_path / "example", env={"LD_LIBRARY_PATH": str(prefix / "lib")})
    assert "found 9.0" in result.stdout


def test_the_examples_build_with_cmake(prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert "found 9.0" in run(tmp_path / "paged_cache").stdout
    assert "found 7.0, 131 kB" in run(tmp_path / "evicting_store").stdout


def test_the_installed_program_uses_its_own_files(prefix, model, random_model):
    program = prefix / "bin" / "kvskim"
    (library,) = re.findall(".*(?:llama|ggml|kvskim).*", run("ldd", program).stdout)
    assert str(prefix) in library
    assert "pip install -r requirements.txt" in refusal(program, "ask")
    commands = Path("lib", "kvskim", "commands")
    (prefix / commands / "venv").symlink_to(BUILD / commands / "venv")
    report = json.loads(
        run(
            program, "ask", "-m", model, "-f", ROOT / "LICENSE", "-n", "4", "--json", "What is it?"
        ).stdout
    )
    assert report["stats"]["decode_steps"] > 0
    run(
        program,
        "exec",
        "--",
        LLAMA / "llama-bench",
        "-m",
        random_model("tiny"),
        "-n",
        "2",
        "-p",
        "2",
    )


def test_the_installed_server_is_the_fallback_and_uses_its_own_files(
    prefix, random_model, monkeypatch
):
    monkeypatch.setenv("PATH", str(prefix / "bin"))
    with serve(
        ["kvskim", "exec", "--", "llama-server", "-m", random_model("tiny-text"), "-c", "512"]
    ) as server:
        assert len(complete(server, 100, 4)) == 4
        maps = Path(f"/proc/{server.child()}/maps").read_text().splitlines()
    libraries = [line for line in maps if re.search("/lib(llama|ggml|kvskim|mtmd)", line)]
    assert libraries and all(str(prefix) in line for line in libraries)


def test_the_library_exports_just_its_headers_and_the_committed_list():
    headers = "".join(header.read_text() for header in (ROOT / "include").glob("*.h"))
    declared = re.findall(r"KVS_API [^(;]*?(kvs_\w+)\(", headers)
    symbols = run("nm", "-D", "--defined-only", "-j", BUILD / "lib" / "libkvskim.so").stdout
    assert sorted(symbols.split()) == sorted(declared)
    assert sorted(declared) == (ROOT / "tests" / "exports.txt").read_text().split()


def test_a_wrong_model_name_or_llama_tree_is_refused(tmp_path):
    assert "org/name" in refusal(ROOT / "scripts" / "model.sh", "../../etc")
    script = ROOT / "scripts" / "llama.sh"
    assert "not a llama.cpp" in refusal(script, "source", env={"LLAMA_DIR": str(tmp_path)})


@pytest.fixture
def hub(monkeypatch):
    """Repositories by name, and under "fetched" what was downloaded."""
    repositories = {"fetched": []}

    def list_files(repository):
        if repository not in repositories:
            raise HfHubHTTPError("not found")
        return repositories[repository]

    def download(*parts, **_):
        repositories["fetched"].append("/".join(parts))
        return "/".join(parts)

    monkeypatch.setattr("huggingface_hub.list_repo_files", list_files)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return repositories


SIDE_FILES = ["mmproj-Q8_0.gguf", "mtp-b-Q8_0.gguf", "eagle3-b-Q8_0.gguf", "imatrix_x.gguf"]
SPLIT = ["Q8_0/b-Q8_0-00001-of-00002.gguf", "Q8_0/b-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("name", "files", "fetched"),
    [
        ("a/b", ["z-Q4_K_M.gguf", "z-Q8_0.gguf", *SIDE_FILES], ["z-Q8_0.gguf"]),
        ("a/b", ["z-Q4_K_M.gguf", *SIDE_FILES], ["z-Q4_K_M.gguf"]),
        ("a/b", ["z.gguf", "b.imatrix.gguf", *SIDE_FILES], ["z.gguf"]),
        ("a/b", ["b-MTP-Q8_0.gguf", "b-MTP-Q4_0.gguf"], ["b-MTP-Q8_0.gguf"]),
        ("a/b", ["b-Q4_0.gguf", "b-eagle3-Q8_0.gguf", "MTP/b-Q8_0.gguf"], ["b-Q4_0.gguf"]),
        ("a/b", ["b-IQ1_M.gguf", *SPLIT], SPLIT),
        ("a/b", ["b-BF16.gguf", "b-F16.gguf", "b-Q4_0_4_4.gguf"], ["b-F16.gguf"]),
        ("a/b:q4_k_m", ["b-UD-Q4_K_M.gguf", "b-Q4_K_M.gguf", *SPLIT], ["b-Q4_K_M.gguf"]),
    ],
)
def test_the_model_itself_is_fetched_with_all_its_parts(hub, name, files, fetched):
    hub["a/b"] = files
    assert fetch_model.fetch(name) == f"a/b/{fetched[0]}"
    assert hub["fetched"] == [f"a/b/{file}" for file in fetched]


def test_a_ready_gguf_is_preferred_to_converting(hub):
    hub["a/b"] = ["model.safetensors", "b-00001-of-00002.gguf"]
    assert fetch_model.fetch("a/b") == "a/b"
    hub["a/b-GGUF"] = ["b-IQ1_M.gguf", "b-mtp-Q8_0.gguf"]
    assert fetch_model.fetch("a/b") == "a/b"
    hub["a/b-GGUF"] = ["b-f16.gguf"]
    assert fetch_model.fetch("a/b") == "a/b-GGUF/b-f16.gguf"


@pytest.mark.parametrize("name", ["a/b", "a/b:Q4_K_M"])
def test_an_unusual_or_missing_type_is_never_chosen_silently(hub, name):
    hub["a/b"] = ["b-IQ1_M.gguf", "b-Q6_K.gguf"]
    with pytest.raises(FileNotFoundError, match=r"a/b:TYPE.*IQ1_M.*Q6_K"):
        fetch_model.fetch(name)
