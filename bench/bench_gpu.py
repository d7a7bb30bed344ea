"""Times decode steps on a GPU, replayed from CUDA graphs, against PyTorch and the copy bandwidth.

Rows are made up: a fifth of the pages hold the attention, from 2% in one head to 38% in another.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import kvskim
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

PAGE = 64
POLICIES = ("dense", "auto", "moira", "quest,keep=0.2", "skim")
BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
Step = Callable[[], torch.Tensor]


@dataclass
class Layer:
    queries: torch.Tensor  # [batch, query heads, width]
    keys: torch.Tensor  # [batch, heads, tokens, width]
    values: torch.Tensor


def make_layer(options: argparse.Namespace, batch: int, tokens: int) -> Layer:
    random = partial(torch.randn, device=options.device, dtype=torch.bfloat16)
    heads, width = options.heads, options.width
    layer = Layer(
        random(batch, heads * options.group, width),
        random(batch, heads, tokens, width),
        random(batch, heads, tokens, width),
    )
    shares = torch.linspace(0.02, 0.38, heads, device=options.device).view(1, heads, 1)
    hot = torch.rand(batch, heads, tokens // PAGE, device=options.device) < shares
    layer.keys[..., 0] = 16 * hot.repeat_interleave(PAGE, 2)
    layer.queries[..., 0] = width**0.5
    return layer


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


def pytorch_step(layer: Layer, folded: bool) -> torch.Tensor:
    """Folding a KV head's group into queries of one head is faster in some back ends."""
    batch, heads, _, width = layer.keys.shape
    queries = layer.queries.view(batch, heads, -1, width) if folded else layer.queries[:, :, None]
    return torch.nn.functional.scaled_dot_product_attention(
        queries, layer.keys, layer.values, enable_gqa=not folded
    ).reshape(layer.queries.shape)


def fastest_pytorch(layers: list[Layer]) -> tuple[float, str]:
    times = []
    for backend in BACKENDS:
        for folded in (False, True):
            steps: list[Step] = [partial(pytorch_step, layer, folded) for layer in layers]
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    steps[0]()
                except RuntimeError:  # this back end has no kernel for the shape
                    continue
                times.append((seconds_per_step(steps), backend.name + ", folded" * folded))
    return min(times)


def our_step(policy: str, layer: Layer) -> tuple[kvskim.CudaLayer, Step]:
    """A whole step: the newest row's update of the index, the choice, attention and the merge."""
    batch, _, tokens, _ = layer.keys.shape
    ours = kvskim.CudaLayer(policy, layer.keys, layer.values)
    slots = torch.arange(batch * tokens, device=layer.keys.device)
    ours.update(slots)
    newest = slots[tokens - 1 :: tokens].contiguous()
    lengths = torch.full_like(newest, tokens, dtype=torch.int32)

    def step() -> torch.Tensor:
        ours.update(newest)
        return ours.attend(layer.queries, lengths)

    return ours, step


def run_case(options: argparse.Namespace, batch: int, tokens: int) -> None:
    layers = [make_layer(options, batch, tokens)]
    dense_bytes = 2 * layers[0].keys.nbytes
    count = -(-options.megabytes * 2**20 // dense_bytes)
    layers += [make_layer(options, batch, tokens) for _ in range(count - 1)]
    source = layers[0].keys.new_empty(options.megabytes * 2**19).normal_()
    bandwidth = 2 * source.nbytes / seconds_per_step([source.clone])
    theirs, name = fastest_pytorch(layers)
    print(f"\nBatch {batch}, {tokens} tokens. A copy moves {bandwidth * 1e-9:.0f} GB/s.")
    print(f"PyTorch's fastest is {name}, at {theirs * 1e6:.1f} us.")
    print("policy               us   read  of copy  of faster dense   error")
    expected, fastest = pytorch_step(layers[0], folded=True).float(), theirs
    for policy in POLICIES:
        made = [our_step(policy, layer) for layer in layers]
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
            raise SystemExit("dense differs from PyTorch")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=2, type=int, action="append", metavar=("BATCH", "TOKENS"))
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--group", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--megabytes", type=int, default=2048, help="least that a graph reads")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    cases = options.case or [(4, 131072), (32, 8192), (1, 4096)]
    if any(tokens % PAGE for _, tokens in cases):
        parser.error(f"TOKENS must be a multiple of {PAGE}")
    torch.manual_seed(0)
    for batch, tokens in cases:
        run_case(options, batch, tokens)
    if torch.cuda.is_available():
        print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
