"""All that the package asks of PyTorch's CUDA side."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def holds(array: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(array, torch.Tensor) and array.is_cuda)


@contextmanager
def current_stream(device: "torch.device") -> Iterator[int]:
    """Makes the device current, and gives its cudaStream_t."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):
        yield cuda.current_stream().cuda_stream
