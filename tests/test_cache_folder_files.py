"""The cache folder's files: faults cost only time, and it keeps to its size and to itself."""

import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cache_folder import PROMPT, assert_same, text
from conftest import KVSKIM, TOKEN_BYTES, refusal, run, wait_for
from random_use import Case, started

BLOCK_BYTES = 64 * TOKEN_BYTES + 4096  # on disk


def flip(path, other):
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= 1
    path.write_bytes(whole)


DAMAGE = {
    "emptied": lambda path, other: path.write_bytes(b""),
    "cut": lambda path, other: os.truncate(path, path.stat().st_size - 1),
    "lengthened": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "flipped": flip,
    "swapped": lambda path, other: shutil.copy(other, path),
    "gone": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize(
    ("model", "policy"), [("plain", "dense"), ("plain", "auto"), ("hybrid", "dense")]
)
def test_a_damaged_file_costs_only_time_and_is_made_again(folder, model, policy):
    """In batches of one block, so that what is computed again has the same bits."""
    setup = {"policy": policy, "options": "-np 1 -b 64 -ub 64"}
    prompt = PROMPT[: 64 * 12 - 1]
    expected = folder.ask(model, prompt, **setup)
    folder.ask(model, prompt, **setup)
    most = folder.stats["reused_tokens"]
    for (name, damage), place in zip(DAMAGE.items(), [0, 3, 5, -2, 4, 6], strict=True):
        files = [path for path in folder.blocks() if int(path.stem.split("-")[1]) <= most + 1]
        damage(files[place], files[1])
        answer = folder.ask(model, prompt, **setup)
        assert folder.stats["reused_tokens"] < most, name
        assert_same(answer, expected, policy)
        folder.ask(model, prompt, **setup)
        assert folder.stats["reused_tokens"] == most, name


@pytest.mark.parametrize("model", ["plain", "hybrid", "sliding"])
def test_a_folder_that_vanishes_under_deferred_tokens(random_model, model):
    steps = [("read", 0, 700), ("restart",), ("read", 0, 700)]
    with started(Case("Library", model, steps, ("dense",), disk=True), random_model) as both:
        ours = both.programs[1]
        assert ours.stats["prompt_tokens"] < 10
        shutil.rmtree(ours.folder / "kept")
        both.play("generate", 6)
        assert ours.stats["prompt_tokens"] > 700 and not ours.stats["reused_tokens"]
        wait_for(lambda: len(list(ours.folder.glob("kept/*/*.kv"))) >= 10)


def in_mounts(script, folder):
    """A launcher that runs the script on the folder, with mounts of its own."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system does not allow a mount namespace")
    return ["unshare", "-rm", "sh", "-c", f'{script} && exec "$@"', folder.path]


def test_a_full_disk(folder):
    folder.path.mkdir()
    folder.launcher = in_mounts('mount -t tmpfs -o size=500k none "$0"', folder)
    other = text(1500, "other")
    with folder.serve("plain", options="-np 1 --cache-ram 0") as server:
        first, _, again = map(server.ask, (PROMPT, other, PROMPT))
    assert_same(again, first)
    assert folder.log.count("No space left on device") == 1
    assert 0 < folder.stats["reused_tokens"] < 500


def test_a_read_only_disk_with_a_damaged_block(folder):
    expected = folder.ask("plain", PROMPT + text(200, "more"), stock=True)
    folder.ask("plain", PROMPT)
    flip(folder.blocks()[10], None)
    folder.launcher = in_mounts('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', folder)
    assert_same(folder.ask("plain", PROMPT + text(200, "more")), expected)
    assert folder.log.count("Read-only file system") == 1 and folder.stats["reused_tokens"] == 640


@pytest.mark.parametrize("model", ["plain", "hybrid"])
def test_a_kill_at_any_point(folder, model):
    prompt = text(3000, "long")
    for files in (0, 1, 5, 20, 35):  # it dies while the next are being written
        with folder.serve(model, options="-np 1 -b 384") as server, ThreadPoolExecutor() as pool:
            child, asking = server.child(), pool.submit(server.ask, prompt)
            while len(folder.blocks()) < files and not asking.done():
                pass
            os.kill(child, signal.SIGKILL)
    assert_same(folder.ask(model, prompt), folder.ask(model, prompt, stock=True))
    assert len(folder.blocks()) >= len(prompt) // 64
    assert model == "hybrid" or folder.stats["reused_tokens"] >= 35 * 64


def test_the_least_recently_used_leaves_go_first(folder):
    size = 50 * BLOCK_BYTES / 1e9
    one, two, three = (PROMPT[:640] + text(1100, name) for name in ("one", "two", "three"))

    def reused(prompt):
        folder.ask("plain", prompt, size=size)
        assert len(folder.blocks()) <= 50
        return folder.stats["reused_tokens"]

    assert [*map(reused, (one, two, one, three))] == [0, 640, 1728, 640]
    assert reused(one) == reused(three) == 1728 and 640 <= reused(two) < 1728
    # A prompt that is larger than the folder keeps its start.
    assert not reused(text(6000, "long")) and 40 * 64 < reused(text(6000, "long")) <= 50 * 64


def test_it_is_private_and_touches_no_other_file(folder):
    folder.ask("plain", PROMPT)
    (own,) = folder.path.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in (folder.path, own, *own.iterdir()))
    assert (own / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f59")
    name = folder.blocks()[0].name
    others = [folder.path / name, own / "notes.kv", own / f"{name}.bak", own / f"0{name}"]
    for path in others:
        path.write_text("mine")
        os.utime(path, (0, 0))
    folder.ask("plain", text(1500, "other"), size=0.001)
    assert not (own / name).exists() and all(path.read_text() == "mine" for path in others)

    own.chmod(0o777)
    folder.ask("plain", text(1500, "other"))
    assert not folder.stats["reused_tokens"] and "it is not private" in folder.log


def test_several_processes_share_a_small_folder(folder):
    prompts = [PROMPT[:700] + text(800, i) for i in range(4)]
    with folder.serve("plain", stock=True) as server:
        expected = [server.ask(prompt) for prompt in prompts]

    def work(seed):
        with folder.serve(
            "plain", options="-np 1 --cache-ram 0", size=40 * BLOCK_BYTES / 1e9
        ) as own:
            for i in random.Random(seed).choices(range(4), k=12):
                assert_same(own.ask(prompts[i]), expected[i])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert 30 < len(folder.blocks()) <= 40 and folder.stats["reused_tokens"]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--cache-size", "5"], 2, "--cache-dir"),
        (["--cache-dir", ""], 2, "--cache-dir"),
        *(
            (["--cache-dir", "x", "--cache-size", bad], 2, "like 2.5")
            for bad in ("0", "2,5", "5MB", "nan", "")
        ),
        (["--cache-dir", "file"], 1, "Not a directory"),
        (["--cache-dir", "file/below"], 1, "Not a directory"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, status, words):
    (tmp_path / "file").write_text("mine")
    assert words in refusal(KVSKIM, "exec", *options, "--", "true", status=status, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_folder_is_named_as_users_type_it(tmp_path, bench):
    command = ["sh", "-c", 'cd / && exec "$@"', "sh", *bench, "-p", "200"]
    name = "new/déjà vu: $1,2/"
    run(KVSKIM, "exec", "--cache-dir", name, "--cache-size", "2GB", "--", *command, cwd=tmp_path)
    assert len(list((tmp_path / name).glob("*/*.kv"))) >= 3
