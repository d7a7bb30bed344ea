"""Keeps torch.compile out of code that hands raw pointers to the library."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def eager(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compiler.disable, for a package that must not import PyTorch."""
    disabled: Callable[_Arguments, _Result] | None = None

    @functools.wraps(function)
    def call(*given: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*given, **named)

    return call
