"""torch.compiler.disable with types. A compiled model runs these functions between its graphs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


def untraced_but_for_its_calls(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function, recursive=False))
