"""Attention that reads and keeps less of a KV cache.

kvskim.enable(model, "graphkv,budget=512")  # then model.generate, as before
"""

from importlib import metadata

from ._attend import attend
from ._counters import Counters
from ._cuda_layer import CudaLayer
from ._errors import ArgumentError, UnsupportedError
from ._rotation import Rotation
from ._rows import Rows
from ._scorer import ScorerInput
from ._store import Store
from ._switch import counters, disable, enable, evaluate, load, save

__version__ = metadata.version("kvskim")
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
