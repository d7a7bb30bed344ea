"""Attention that reads and keeps less of a KV cache.

kvskim.enable(model, "graphkv,budget=512")  # then model.generate, as before
"""

from ._attend import attend
from ._counters import Counters
from ._cuda_layer import CudaLayer
from ._errors import ArgumentError, UnsupportedError
from ._native import library as _library
from ._rotation import Rotation
from ._rows import Rows
from ._scorer import ScorerInput
from ._store import Store
from ._switch import counters, disable, enable, evaluate, load, save

__version__: str
__all__ = [
    "ArgumentError",
    "Counters",
    "CudaLayer",
    "Rotation",
    "Rows",
    "ScorerInput",
    "Store",
    "UnsupportedError",
    "attend",
    "counters",
    "disable",
    "enable",
    "evaluate",
    "load",
    "save",
]


def __getattr__(name: str) -> str:
    """The version is the C library's, which is loaded only at first use."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return str(_library().kvs_version().decode())
