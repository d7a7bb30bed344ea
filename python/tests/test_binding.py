"""NumPy and torch through attend and Store."""

import copy
import ctypes
import gc
import os
import pickle
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import kvskim
import numpy as np
import pytest
import torch
from conftest import ROOT, run
from kvskim import _arrays, _native

pytestmark = pytest.mark.once


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


QUERIES, KEYS, VALUES = normal(4, 40, 16), normal(2, 40, 16, seed=1), normal(2, 40, 8, seed=2)


def oracle(queries, keys, values, scale=0.25, softcap=None, sliding_window=None, sinks=None):
    queries, keys, values = (torch.as_tensor(part).double() for part in (queries, keys, values))
    group = len(queries) // len(keys)
    logits = scale * queries @ keys.repeat_interleave(group, 0).mT
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    rows = torch.arange(keys.shape[1])
    distance = rows[-queries.shape[1] :, None] - rows
    weights = logits.exp() * ((distance >= 0) & (distance < (sliding_window or len(rows))))
    sunk = 0 if sinks is None else torch.as_tensor(sinks).exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sunk) @ values.repeat_interleave(group, 0)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


def filled(policy="dense"):
    store = kvskim.Store(policy, layers=2)
    store.append(0, KEYS, VALUES)
    store.attend(0, QUERIES)
    return store


def test_the_structs_match_the_header(tmp_path):
    structs = {
        "context_options": _native.ContextOptions,
        "counters": _native.Counters,
        "policy_info": _native.PolicyInfo,
        "view": _native.View,
        "batch": _native.Batch,
        "ranking": _native.Ranking,
        "store_info": _native.StoreInfo,
    }
    checks = [f"KVS_{name} == {getattr(_native, name)}" for name in ("F32", "F16", "BF16")]
    for name, struct in structs.items():
        checks.append(f"sizeof(kvs_{name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            checks.append(f"offsetof(kvs_{name}, {field}) == {getattr(struct, field).offset}")
            checks.append(f"sizeof(((kvs_{name} *)0)->{field}) == {ctypes.sizeof(kind)}")
    lines = [f'_Static_assert({check}, "{check}");' for check in checks]
    (tmp_path / "layout.c").write_text("\n".join(["#include <kvskim.h>", *lines]))
    run("cc", "-fsyntax-only", "-I", ROOT / "include", tmp_path / "layout.c")


@pytest.mark.parametrize("count", [1, 7, 40])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.5, "softcap": 2.0}, {"sliding_window": 5}, {"sinks": normal(4, seed=3)}],
)
def test_attention_equals_the_oracle(count, options):
    expected = oracle(QUERIES[:, -count:], KEYS, VALUES, **options)
    result = kvskim.attend(QUERIES[:, -count:], KEYS, VALUES, **options)
    assert isinstance(result, np.ndarray)
    assert_close(result, expected)
    with kvskim.Store("dense", layers=1, threads=3) as store:
        store.append(0, KEYS[:, :9], VALUES[:, :9])
        store.append(0, KEYS[:, 9:], VALUES[:, 9:])
        assert_close(store.attend(0, QUERIES[:, -count:], **options), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_of_any_row_type_and_stride_order(dtype):
    keys = torch.tensor(KEYS, dtype=dtype).transpose(0, 1).contiguous().transpose(0, 1)
    values = torch.tensor(VALUES, dtype=dtype, requires_grad=True)
    result = kvskim.attend(torch.tensor(QUERIES), keys, values)
    assert isinstance(result, torch.Tensor)
    assert_close(result, oracle(QUERIES, keys, values.detach()))
    assert _arrays.BorrowedRows(keys, values).view.keys == keys.data_ptr()
    store = kvskim.Store(layers=1)
    store.append(0, keys, values)
    assert np.array_equal(store.rows(0).keys, keys.float())
    assert np.array_equal(store.rows(0).values, values.detach().float())


def test_arrays_are_not_copied():
    keys = normal(50_000, 2, 64).swapaxes(0, 1)
    keys.flags.writeable = False
    tracemalloc.start()
    kvskim.attend(keys[:, -1:], keys, keys[..., :32])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < keys.nbytes / 100


def test_python_runs_during_a_call_and_cannot_free_its_arrays():
    rows = torch.tensor(normal(8, 8000, 64))
    expected = kvskim.attend(rows[:, -1:].clone(), rows.clone(), rows.clone())
    with ThreadPoolExecutor(1) as pool:
        call, ticks = pool.submit(kvskim.attend, rows, rows, rows, threads=1), 0
        while not call.done():
            time.sleep(0.001)
            ticks += 1
            if ticks == 20:
                with pytest.raises(RuntimeError, match="not resizable"):
                    rows.untyped_storage().resize_(0)
                rows.set_(torch.zeros(1))
    assert ticks > 20
    assert_close(call.result()[:, -1:], expected)


def test_a_store_needs_nothing_of_the_arrays_it_was_given():
    keys, store = KEYS.copy(), kvskim.Store(layers=1)
    store.append(0, keys, VALUES)
    keys[:] = np.nan
    gone = weakref.ref(keys)
    del keys
    assert gone() is None
    assert_close(store.attend(0, QUERIES), oracle(QUERIES, KEYS, VALUES))
    rows = store.rows(0)
    store.close()
    assert np.array_equal(rows.keys, KEYS)


def emptied_tensor():
    tensor = torch.tensor(KEYS)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make_keys", "message"),
    [
        (lambda: KEYS.astype(np.float64), "dtype float64"),
        (lambda: KEYS.astype(">f4"), "dtype >f4"),
        (lambda: torch.tensor(KEYS).long(), "dtype int64"),
        (lambda: KEYS.tolist(), "is a list"),
        (lambda: KEYS[0], r"must be \[heads, tokens, width\]"),
        (lambda: KEYS[:, :0], "not empty"),
        (lambda: KEYS[:, :39], "tokens must agree"),
        (lambda: KEYS[:, :, :12], "wide|width"),
        (lambda: KEYS[:, ::-1], "negative stride"),
        (lambda: np.asfortranarray(KEYS), "contiguous along its last axis"),
        (lambda: np.frombuffer(b"." + KEYS.tobytes(), "f4", offset=1).reshape(2, 40, 16), "align"),
        (lambda: np.broadcast_to(KEYS[:, :1], (2, 2**32 + 40, 16)), "out of range"),
        (lambda: torch.tensor(KEYS, device="meta"), "must be on the CPU"),
        (lambda: torch.tensor(KEYS).to_sparse(), "sparse"),
        (emptied_tensor, "past the end of its storage"),
    ],
)
def test_a_wrong_array_is_refused_and_changes_nothing(make_keys, message):
    store = filled()
    with pytest.raises(kvskim.ArgumentError, match=message):
        kvskim.attend(QUERIES, make_keys(), VALUES)
    with pytest.raises(kvskim.ArgumentError, match=message):
        store.append(0, make_keys(), VALUES)
    assert np.array_equal(store.rows(0).keys, KEYS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.attend(0, QUERIES.astype(np.float16)), "must be float32"),
        (lambda store: store.attend(0, QUERIES[:3]), "3 query heads cannot share 2"),
        (lambda store: store.attend(0, normal(4, 41, 16)), "41 queries"),
        (lambda store: store.attend(0, QUERIES, sinks=normal(3)), "3 sinks for 4"),
        (lambda store: store.attend(0, QUERIES, scale=float("nan")), "finite"),
        (lambda store: store.attend(1, QUERIES), "no rows"),
        (lambda store: store.rows(2), "layer is 2"),
        (lambda store: store.rows(2**32), "out of range"),
        (lambda store: store.truncate(-1), "tokens is -1"),
        (lambda store: store.evict(0, normal(2, 39)), r"which is \[2, 40\]"),
        (lambda store: store.evict(0, normal(2, 40) * np.inf), "not finite"),
        (lambda store: kvskim.Store("snap", layers=1), "choose from auto, dense"),
        (lambda store: kvskim.Store("dense\0junk", layers=1), "must be a string"),
        (lambda store: kvskim.Store(layers=1, threads=0), "threads is 0"),
    ],
)
def test_a_wrong_argument_says_why(call, message):
    with pytest.raises(kvskim.ArgumentError, match=message):
        call(filled("knorm,budget=8"))


def test_other_failures_have_their_own_exceptions(tmp_path):
    with pytest.raises(OSError, match="archive folder"):
        kvskim.Store(f"knorm,archive={tmp_path}/missing", layers=1)
    with pytest.raises(kvskim.UnsupportedError, match="pickled"):
        pickle.dumps(filled())
    with pytest.raises(MemoryError):
        rows = np.broadcast_to(normal(1, 1, 4096), (256, 2**30, 4096))
        kvskim.Store(layers=1).append(0, rows, rows)


def test_a_store_closed_under_another_thread_refuses_the_next_call():
    store, started = filled(), threading.Event()

    def attend_for_ever():
        while True:
            store.attend(0, QUERIES)
            store.rows(0)
            started.set()

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(attend_for_ever)
        started.wait(10)
        store.close()
        with pytest.raises(kvskim.ArgumentError, match="closed"):
            call.result()
    store.close()


def test_own_scores_choose_the_rows_of_uneven_heads():
    store = filled("knorm,budget=10,heads=adaptive")
    original = copy.deepcopy(store)
    assert store.eviction_due(0)
    store.evict(0, np.arange(80, 0, -1, dtype=np.float32).reshape(2, 40))
    rows = store.rows(0)
    assert rows.positions.tolist() == [[*range(18)], [0, 1, *[-1] * 16]]
    assert np.array_equal(rows.values[0], VALUES[0, :18]) and not rows.keys[1, 2:].any()
    assert store.counters()["evictions"] == 1 and original.counters()["evictions"] == 0
    del store
    gc.collect()
    assert np.array_equal(original.rows(0).keys, KEYS)


def test_several_queries_are_exact_unless_they_are_drafts():
    queries, keys = 3 * normal(2, 4, 16), normal(2, 600, 16, seed=1)
    store = kvskim.Store("skim,gamma=0.5", layers=1)
    store.append(0, keys, keys)
    assert_close(store.attend(0, queries / 3), oracle(queries / 3, keys, keys))
    assert store.counters()["decode_steps"] == 0
    store.attend(0, queries, drafts=True)
    assert store.counters()["sparse_steps"] == 4


FORKING = """
import os, signal, numpy, kvskim, torch
rows = numpy.random.default_rng(0).standard_normal((4, 600, 32), "float32")
expected = torch.nn.functional.scaled_dot_product_attention(
    *3 * [torch.tensor(rows)[None]], is_causal=True
)[0].numpy()

def attends():
    return numpy.allclose(kvskim.attend(rows, rows, rows, threads=2), expected, atol=1e-4)

for started_by in ("PyTorch", "kvskim"):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not attends())
    assert os.waitpid(child, 0)[1] == 0, f"after threads of {started_by}"
    assert attends()
"""


def test_a_child_of_fork_attends_whoever_had_started_threads():
    run(sys.executable, "-c", FORKING, env=os.environ | {"OMP_NUM_THREADS": "2"})


def test_each_store_counts_its_own_work():
    first, second = filled("moira"), filled("moira")
    kvskim.attend(QUERIES[:, -1:], KEYS, VALUES)
    first.attend(0, QUERIES[:, -1:])
    counted = first.counters()
    assert (counted["decode_steps"], counted["prompt_queries"]) == (1, 40)
    assert counted["bytes_dense"] == KEYS.nbytes + VALUES.nbytes
    assert counted["fallbacks"] == {"short": 1} and second.counters()["decode_steps"] == 0
