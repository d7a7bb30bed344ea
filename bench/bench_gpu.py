"""Times decode steps on a GPU, replayed from CUDA graphs, against PyTorch and the copy bandwidth.

Rows are made up: a fifth of the pages hold the attention, from 2% in one head to 38% in another.
In a ragged batch, each sequence is a quarter as long as the one before, down to 1,024 tokens.
A paged one has shuffled blocks behind a block table, which PyTorch does not get. Only a model's
recorded rows say how much a policy reads.
"""

import argparse
import itertools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import kvskim
import torch
from recorded import Call, read_calls
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PAGE = 64
POLICIES = ("dense", "moira", "quest,keep=0.2", "skim")
CONTENT, BRANCH = 512, 64  # of an MLA row
SHORTEST = 1024
MOST_BYTES = 8 * 2**30  # of keys, with the padding of a ragged batch
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
Step = Callable[[], torch.Tensor]


@dataclass
class Layer:
    queries: torch.Tensor  # [batch, query heads, width]
    keys: torch.Tensor  # [batch, heads, tokens, width]
    values: torch.Tensor
    lengths: list[int]


def make_latent_layer(options: argparse.Namespace, lengths: list[int]) -> Layer:
    random = partial(torch.randn, device=options.device, dtype=torch.bfloat16)
    rows = random(len(lengths), 1, lengths[0], CONTENT + BRANCH)
    queries = random(len(lengths), options.heads * options.group, CONTENT + BRANCH)
    return Layer(queries, rows, rows[..., :CONTENT], lengths)


def make_layer(options: argparse.Namespace, lengths: list[int]) -> Layer:
    random = partial(torch.randn, device=options.device, dtype=torch.bfloat16)
    batch, tokens, heads, width = len(lengths), lengths[0], options.heads, options.width
    layer = Layer(
        random(batch, heads * options.group, width),
        random(batch, heads, tokens, width),
        random(batch, heads, tokens, width),
        lengths,
    )
    shares = torch.linspace(0.02, 0.38, heads, device=options.device).view(1, heads, 1)
    hot = torch.rand(batch, heads, tokens // PAGE, device=options.device) < shares
    layer.keys[..., 0] = 16 * hot.repeat_interleave(PAGE, 2)
    layer.queries[..., 0] = width**0.5
    return layer


def make_recorded_layer(options: argparse.Namespace, call: Call, lengths: list[int]) -> Layer:
    """Each sequence has the same rows, and one of the last tokens' queries."""
    batch = len(lengths)
    queries = call.queries[-batch:] * call.scale * call.keys.shape[2] ** 0.5
    keys, values = (
        torch.tensor(rows, device=options.device).transpose(0, 1).repeat(batch, 1, 1, 1)
        for rows in (call.keys, call.values)
    )
    return Layer(torch.tensor(queries).to(keys), keys, values, lengths)


def seconds_per_step(steps: list[Step]) -> float:
    """The steps are of different layers, so that none finds its rows in the L2 cache."""
    for step in steps:
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in steps:
            step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(41)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times: list[float] = [events[i].elapsed_time(events[i + 1]) for i in range(10, 40)]
    return statistics.median(times) * 1e-3 / len(steps)


def grouped(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return scaled_dot_product_attention(queries[:, :, None], keys, values, enable_gqa=True)[:, :, 0]


def folded(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Folding a KV head's group into queries of one head is faster in some back ends."""
    return scaled_dot_product_attention(
        queries.unflatten(1, (keys.shape[1], -1)), keys, values
    ).flatten(1, 2)


def products(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Most back ends take no row as wide as MLA's."""
    logits = queries.unflatten(1, (keys.shape[1], -1)) @ keys.mT * keys.shape[3] ** -0.5
    weighted: torch.Tensor = logits.softmax(-1) @ values
    return weighted.flatten(1, 2)


def pytorch_step(layer: Layer, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
    """A call for each length, so that no padding is read."""
    results, first = [], 0
    for length, same in itertools.groupby(layer.lengths):
        own = slice(first, first := first + len(list(same)))
        results.append(
            attend(layer.queries[own], layer.keys[own, :, :length], layer.values[own, :, :length])
        )
    return torch.cat(results) if len(results) > 1 else results[0]


def fastest_pytorch(layers: list[Layer]) -> tuple[float, str]:
    times = []
    for backend, attend in (
        *itertools.product(BACKENDS, (grouped, folded)),
        (SDPBackend.MATH, products),
    ):
        steps: list[Step] = [partial(pytorch_step, layer, attend) for layer in layers]
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                steps[0]()
            except RuntimeError:  # this back end has no kernel for the shape
                continue
            times.append((seconds_per_step(steps), f"{backend.name}, {attend.__name__}"))
    return min(times)


def our_step(policy: str, layer: Layer, paged: bool) -> tuple[kvskim.CudaLayer, Step]:
    """A whole step: the newest row's update of the index, the choice, attention and the merge."""
    batch, _, tokens, _ = layer.keys.shape
    keys, values, table = layer.keys, layer.values, None
    slots = torch.arange(batch * tokens, device=keys.device)
    if paged:
        blocks = torch.randperm(len(slots) // PAGE, device=keys.device)
        keys, values = (
            rows.unflatten(2, (-1, PAGE))
            .transpose(1, 2)
            .flatten(0, 1)[blocks.argsort()]
            .contiguous()
            for rows in (keys, values)
        )
        table = blocks.view(batch, -1).int()
        slots = blocks[slots // PAGE] * PAGE + slots % PAGE
    ours = kvskim.CudaLayer(policy, keys, values)
    ours.append(slots)
    lengths = slots.new_tensor(layer.lengths, dtype=torch.int32)
    # As in 63 steps of 64, they fill no page.
    newest = slots.view(batch, -1)[range(batch), lengths.long() - 2]

    def step() -> torch.Tensor:
        ours.append(newest)
        return ours.attend(layer.queries, lengths, block_table=table)

    return ours, step


def run_case(options: argparse.Namespace, kind: str, make: Callable[[], Layer]) -> bool:
    """Returns whether dense was right."""
    layers, latent = [make()], kind == "MLA"
    lengths = layers[0].lengths
    dense_bytes = sum(lengths) * layers[0].keys[0, :, 0].nbytes * (1 if latent else 2)
    count = min(-(-options.megabytes * 2**20 // dense_bytes), MOST_BYTES // layers[0].keys.nbytes)
    layers += [make() for _ in range(count - 1)]
    source = layers[0].keys.new_empty(options.megabytes * 2**19).normal_()
    bandwidth = 2 * source.nbytes / seconds_per_step([source.clone])
    theirs, name = fastest_pytorch(layers)
    span = f"{lengths[0]} to {lengths[-1]}" if lengths[-1] < lengths[0] else lengths[0]
    print(f"\n{kind}, batch {len(lengths)}, {span} tokens.")
    print(f"A copy moves {bandwidth * 1e-9:.0f} GB/s.")
    print(f"PyTorch's fastest is {name}, at {theirs * 1e6:.1f} us.")
    print("policy               us   read  of copy  of faster dense   error")
    expected, fastest = pytorch_step(layers[0], folded).float(), theirs
    right = True
    for policy in POLICIES[:1] if latent else POLICIES:
        made = [our_step(policy, layer, kind == "Paged GQA") for layer in layers]
        ours, step = made[0]
        before = ours.counters()["bytes_read"]
        error = float((step().float() - expected).norm() / expected.norm())
        read = ours.counters()["bytes_read"] - before
        seconds = seconds_per_step([step for _, step in made])
        fastest = min(fastest, seconds) if policy == "dense" else fastest
        print(
            f"{policy:15} {seconds * 1e6:7.1f} {read / dense_bytes:6.1%} "
            f"{read / seconds / bandwidth:8.1%} {seconds / fastest:16.1%} {error:7.4f}"
        )
        if policy == "dense" and not error < 0.02:
            right = False
    return right


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=2, type=int, action="append", metavar=("BATCH", "TOKENS"))
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--group", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--megabytes", type=int, default=2048, help="least that a graph reads")
    parser.add_argument("--rows", type=Path, help="also time these, from record_rows")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    cases = options.case or [(4, 131072), (32, 16384), (1, 4096)]
    if any(tokens % PAGE for _, tokens in cases):
        parser.error(f"TOKENS must be a multiple of {PAGE}")
    torch.manual_seed(0)
    right = True
    makers = {"GQA": make_layer, "Paged GQA": make_layer, "MLA": make_latent_layer}
    for (batch, tokens), (kind, make) in itertools.product(cases, makers.items()):
        even = [tokens] * batch
        ragged = [max(tokens // 4**i // PAGE * PAGE, min(tokens, SHORTEST)) for i in range(batch)]
        for lengths in [even] if ragged == even or kind == "Paged GQA" else [even, ragged]:
            right &= run_case(options, kind, partial(make, options, lengths))
    for number, call in enumerate(read_calls(options.rows) if options.rows else []):
        lengths = [len(call.keys)] * max(batch for batch, _ in cases)
        layer = partial(make_recorded_layer, options, call, lengths)
        right &= run_case(options, f"Recorded call {number}", layer)
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if not right:
        raise SystemExit("dense differs from PyTorch")


if __name__ == "__main__":
    main()
