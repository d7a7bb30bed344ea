import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import random_model as models

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / os.environ.get("KVSKIM_BUILD", "build")
KVSKIM = BUILD / "bin" / "kvskim"
PLUGIN = BUILD / "lib" / "libggml-kvskim.so"
LLAMA = ROOT / "build" / "bin"
sys.path.append(str(BUILD / "lib" / "kvskim" / "commands"))  # has the package
FULL = bool(os.environ.get("KVSKIM_FULL_TESTS"))
TOKEN_BYTES = 2 * 2 * 2 * 64 * 2  # in the cache of a tiny model
LETTERS = (ROOT / "examples" / "letters.txt").read_text()


def run(*command, status=0, env=None, timeout=1500, **options):
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        **({} if {"input", "stdin"} & set(options) else {"stdin": subprocess.DEVNULL}),
        **options,
    )
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def refusal(*command, status=1, **options):
    """The one message that a failing command prints."""
    result = run(*command, status=status, **options)
    # A thread of llama.cpp's may have written a line's time and level, and not yet its text.
    lines = re.findall(r"^(?:[\d.]+ )?(?:[A-Z] )?(kvskim: .*)", result.stderr, re.MULTILINE)
    messages = [line for line in lines if not line.startswith("kvskim: active")]
    assert len(messages) == 1, result.stderr
    return messages[0]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def body(prompt_tokens, new_tokens, seed=0, **options):
    """Letters alone, so that the reply is valid text."""
    letters = range(4 + ord("a"), 4 + ord("z") + 1)
    prompt = random.Random(seed).choices(letters, k=prompt_tokens)
    options |= {"logit_bias": [[letter, 100] for letter in letters], "return_tokens": True}
    return {"prompt": prompt, "n_predict": new_tokens, "temperature": 0, **options}


def complete(server, *arguments, **options):
    return server.request("/completion", body(*arguments, **options))["tokens"]


def document_with_fact(fact, characters):
    middle = LETTERS.index("\n\n", characters // 3)
    return f"{LETTERS[:middle]}\n\n{fact}{LETTERS[middle:characters]}"


@pytest.fixture(scope="session")
def model():
    """Real weights; `make test` fetches them."""
    return Path(os.environ["KVSKIM_TEST_MODEL"])


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def make(shape):
        path = folder / f"{shape}.gguf"
        if not path.exists():
            models.write(models.SHAPES[shape], path)
        return path

    return make


@pytest.fixture
def bench(random_model):
    return [LLAMA / "llama-bench", "-m", random_model("tiny"), "-p", "0", "-n", "8", "-r", "1"]


@pytest.fixture(scope="session")
def conda():
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    return Path(run(ROOT / "scripts" / "conda_llama.sh").stdout.strip())


@pytest.fixture
def archive():
    """On the checkout's disk, since the temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        yield Path(folder)


@pytest.fixture
def folder(tmp_path, random_model):
    from cache_folder import Folder  # which imports this file

    return Folder(tmp_path, random_model)
