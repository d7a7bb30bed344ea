"""CUDA tensors through the binding."""

import copy
import ctypes
import os

import bench_gpu
import bench_threads
import kvskim
import pytest
import recorded
import torch
from kvskim import _native
from kvskim._context import context

pytestmark = pytest.mark.once


def random(device, *shape, dtype=torch.float16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def integers(device, numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def on_cpu(queries, keys, values, **options):
    arrays = (tensor.float().cpu().numpy() for tensor in (queries, keys, values))
    return torch.from_numpy(kvskim.attend(*arrays, **options))


def assert_near(got, expected):
    torch.testing.assert_close(got.float().cpu(), expected, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attend_takes_cuda_tensors(gpu, dtype):
    queries = random(gpu, 70, 4, 32, dtype=dtype).transpose(0, 1)
    keys, values = random(gpu, 2, 150, 32, dtype=dtype), random(gpu, 2, 150, 16, dtype=dtype) / 4
    options = {"softcap": 2.0, "sliding_window": 100, "scale": 0.3}
    sinks = torch.tensor([0.0, 1, 2, 3])
    got = kvskim.attend(queries, keys, values, sinks=sinks.to(gpu), **options)
    assert got.dtype == dtype and got.device == keys.device
    assert_near(got, on_cpu(queries, keys, values, sinks=sinks, **options))


def paged(device, policy):
    """Keys and values side by side in blocks, with a needle in block 3."""
    cache = random(device, 12, 64, 2, 2, 32)
    queries = random(device, 2, 4, 32)
    keys, values = (cache[:, :, side].transpose(1, 2) for side in (0, 1))
    keys[3, :, 5:40] = 3 * queries[0].view(2, 2, 32).sum(1, keepdim=True)
    layer = kvskim.CudaLayer(policy, keys, values)
    layer.update(torch.arange(12 * 64, device=device))
    table = integers(device, [[9, 1, 3, 7, 5, 11, 0, 2], [4, 6, 0, 0, 0, 0, 0, 0]])

    def expected(sequence, length):
        rows = (side[table[sequence]].transpose(0, 1).flatten(1, 2) for side in (keys, values))
        return on_cpu(queries[sequence, :, None], *(side[:, :length] for side in rows))[:, 0]

    return layer, queries, table, expected


@pytest.mark.parametrize("policy", ["dense", "moira", "quest,budget=192", "skim"])
def test_a_paged_cache_is_read_where_it_lies(gpu, policy):
    layer, queries, table, expected = paged(gpu, policy)
    got = layer.attend(queries, integers(gpu, [500, 70]), block_table=table)
    assert_near(got, torch.stack([expected(0, 500), expected(1, 70)]))
    counters = layer.counters()
    assert counters["decode_steps"] == 2 and counters["bytes_dense"] == 570 * 2 * 128
    assert counters["sparse_steps"] == (policy != "dense")
    assert counters["fallbacks"] == ({} if policy == "dense" else {"short": 1})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch's graphs need a GPU")
def test_pytorch_captures_a_step():
    layer, queries, table, expected = paged("cuda", "moira")
    lengths, graph = integers("cuda", [10, 10]), torch.cuda.CUDAGraph()
    layer.attend(queries, lengths, block_table=table)
    with torch.cuda.graph(graph):
        got = layer.attend(queries, lengths, block_table=table)
    lengths.copy_(integers("cuda", [500, 0]))
    graph.replay()
    assert_near(got[0], expected(0, 500))
    assert not got[1].any()


def test_wrong_tensors_are_refused(gpu):
    rows, queries, lengths = random(gpu, 1, 2, 80, 32), random(gpu, 1, 4, 32), integers(gpu, [80])
    layer = kvskim.CudaLayer("moira", rows, rows.clone())
    for call, words in [
        (lambda: layer.attend(queries.bfloat16(), lengths), "the queries are torch.bfloat16"),
        (lambda: layer.attend(queries[..., :16], lengths), r"must be \[sequences, heads, 32\]"),
        (lambda: layer.attend(queries, lengths.long()), "lengths must be contiguous and int32"),
        (lambda: layer.attend(queries, lengths.repeat(2)), r"lengths has shape \[2\]"),
        (lambda: layer.attend(queries, lengths.cpu().numpy()), "must be a CUDA tensor"),
        (lambda: layer.attend(queries, lengths, sinks=queries[0, 0].float()), "sinks has shape"),
        (lambda: layer.attend(queries.repeat(2, 1, 1), lengths.repeat(2)), "need a block table"),
        (lambda: layer.update(lengths), "int64"),
        (lambda: kvskim.CudaLayer("dense", rows, rows[:, :, :40]), "values has shape"),
        (lambda: kvskim.CudaLayer("dense", rows.mT, rows.mT), "contiguous along its last axis"),
    ]:
        with pytest.raises(kvskim.ArgumentError, match=words):
            call()
    for call, words in [
        (lambda: kvskim.CudaLayer("vestige", rows, rows.clone()), "vestige"),
        (lambda: kvskim.CudaLayer("skim", rows, rows[..., :16]), "MLA"),
        (lambda: kvskim.CudaLayer("dense", *2 * [rows.to(torch.float8_e4m3fn)]), "float8"),
        (lambda: copy.deepcopy(layer), "cannot be copied"),
    ]:
        with pytest.raises(kvskim.UnsupportedError, match=words):
            call()
    rows.untyped_storage().resize_(0)
    with pytest.raises(kvskim.ArgumentError, match="past the end of its storage"):
        layer.attend(queries, lengths)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_installed_library_says_that_there_is_no_gpu():
    view = _native.View(16, 32, key_type=1, value_type=1, key_width=8, value_width=8)
    view.blocks = view.block_tokens = view.heads = 1
    measure, buffers = _native.library().kvs_cuda_size_buffers, _native.CudaBuffers()
    with pytest.raises(RuntimeError, match=r"there is no GPU|built without CUDA"):
        context().call(measure, ctypes.c_void_p(), view, None, buffers)


def record_one_needle(path):
    keys = random("cpu", 1024, 2, 32)
    keys[500] = 3
    header = recorded.HEADER.pack(recorded.MARK, 0, 1024, 2, 4, 32, 0.2, 0)
    rows = (keys, random("cpu", 1024, 2, 32), torch.ones(recorded.QUERIES, 4, 32))
    path.write_bytes(header + b"".join(own.numpy().tobytes() for own in rows))


def test_the_benchmark_reads_a_fifth_of_the_pages(gpu, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(bench_gpu, "seconds_per_step", lambda steps: 1.0)
    record_one_needle(tmp_path / "rows")
    options = "--case 2 8192 --heads 4 --group 2 --width 32 --megabytes 1 --device"
    bench_gpu.main([*options.split(), gpu, "--rows", str(tmp_path / "rows")])
    tables = [table.splitlines() for table in capsys.readouterr().out.strip().split("\n\n")][:6]
    assert [table[0] for table in tables] == [
        "GQA, batch 2, 8192 tokens.",
        "GQA, batch 2, 8192 to 2048 tokens.",
        "Paged GQA, batch 2, 8192 tokens.",
        "MLA, batch 2, 8192 tokens.",
        "MLA, batch 2, 8192 to 2048 tokens.",
        "Recorded call 0, batch 2, 1024 tokens.",
    ]
    read = [
        {row.split()[0]: float(row.split()[2].rstrip("%")) for row in table[4:]} for table in tables
    ]
    assert all(own["dense"] == 100 for own in read)
    assert 15 < read[0]["moira"] < 30 and 15 < read[2]["moira"] < 30 and read[5]["skim"] < 40


def test_the_cpu_is_timed_on_each_count_of_threads(capsys):
    bench_threads.main(["--pages", "20"])
    counts, *rows = capsys.readouterr().out.splitlines()
    threads = counts.split(": ")[1].split()
    assert (threads[0], int(threads[-1])) == ("1", len(os.sched_getaffinity(0)))
    assert [row.count("x)") for row in rows] == [len(threads)] * 5
