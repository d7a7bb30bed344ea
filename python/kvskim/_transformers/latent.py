"""MLA layers. Their cache stays latent, and the projection that would expand it moves to the
queries and the result."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.functional import linear

from .._errors import UnsupportedError
from .sequence import as_output

# Expanded attention takes about a third of the arithmetic, which pays for expanding this many.
LEAST_EXPANDED_TOKENS = 256
WIDENED_HEADS = 16  # whose weights stay in the CPU's cache as float32


def is_latent(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "expand_kv")


def _refuse(module: object) -> NoReturn:
    raise UnsupportedError(
        f"kvskim cannot serve {type(module).__name__}: its MLA rows must be expanded by a plain "
        "linear kv_b_proj, with no bias, adapter or quantisation"
    )


def _projections(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """From the latent to keys and to values, each [heads, head_dim, latent]."""
    if type(module.kv_b_proj) is not torch.nn.Linear:  # it may have changed since `enable`
        _refuse(module)
    weight = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
    return weight[:, : module.qk_nope_head_dim], weight[:, module.qk_nope_head_dim :]


def _project(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each head. Rows and results are rounded to the weights' type, so that a CPU and a GPU
    agree. Most CPUs multiply 16-bit matrices tens of times slower than float32 ones."""
    if rows.dtype == weights.dtype:
        return rows @ weights
    rows = rows.type_as(weights).float()
    result = weights.new_empty(*rows.shape[:2], weights.shape[2])
    for first in range(0, len(rows), WIDENED_HEADS):
        heads = slice(first, first + WIDENED_HEADS)
        result[heads] = rows[heads] @ weights[heads].float()
    return result


def value_head_dim(module: Any) -> int:
    return int(module.kv_b_proj.out_features // module.num_heads - module.qk_nope_head_dim)


def _expand(
    module: Any, latent: torch.Tensor, rope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    both = linear(latent[:, 0], module.kv_b_proj.weight).unflatten(2, (module.num_heads, -1))
    keys, values = both.transpose(1, 2).tensor_split([module.qk_nope_head_dim], -1)
    return torch.cat((keys, rope.expand(-1, module.num_heads, -1, -1)), -1), values


@torch.no_grad()
def check_latent(module: Any) -> None:
    """Tries one row, since models differ in what they do on the way out of the cache."""
    names = ("kv_b_proj", "num_heads", "qk_nope_head_dim", "qk_rope_head_dim")
    if all(hasattr(module, name) for name in names) and type(module.kv_b_proj) is torch.nn.Linear:
        weight = module.kv_b_proj.weight
        latent, rope = (
            torch.arange(size).cos().to(weight).view(1, 1, 1, size)
            for size in (weight.shape[1], module.qk_rope_head_dim)
        )
        theirs = type(module).expand_kv(module, latent, rope)
        pairs = zip(_expand(module, latent, rope), theirs, strict=True)
        if all(ours.shape == own.shape and torch.allclose(ours, own) for ours, own in pairs):
            return
    _refuse(module)


def attend_latent(
    module: Any,
    attend_stored: Callable[..., torch.Tensor],
    attend_alone: Callable[..., torch.Tensor] | None,
    needed_queries: int,
    number: int,
    queries: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
) -> torch.Tensor:
    """`attend_alone` may serve a prefill that has no earlier rows. The store then attends only the
    last `needed_queries`, which its scorer goes by."""
    expands = attend_alone and queries.shape[2] >= max(LEAST_EXPANDED_TOKENS, 2 * needed_queries)
    to_keys, to_values = _projections(module)
    stored = queries[0, :, -needed_queries:] if expands else queries[0]
    query_nope, query_rope = stored.tensor_split([module.qk_nope_head_dim], -1)
    absorbed = torch.cat((_project(query_nope, to_keys), query_rope), -1).type_as(queries)
    rows = torch.cat((latent, rope), -1)
    result = attend_stored(number, absorbed[None], rows, rows[..., : latent.shape[-1]])
    if attend_alone and expands:
        return attend_alone(number, queries, *_expand(module, latent, rope))
    return as_output(_project(result[0].transpose(0, 1), to_values.mT))
