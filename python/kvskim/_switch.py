"""The way into transformers, which is imported only here and only when it is called for."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from os import PathLike
from os.path import abspath
from typing import TYPE_CHECKING, Any

from ._counters import Counters
from ._errors import UnsupportedError
from ._scorer import Scorer

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import DynamicCache, PreTrainedTokenizerBase

OLDEST, NEWEST = (5, 23), (5, 27)


def _check_version() -> None:
    import transformers

    version = transformers.__version__
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise UnsupportedError(
            f"transformers {version} is installed; kvskim is tested with "
            "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        )


def enable(
    model: "Module",
    policy: str | None = None,
    *,
    scorer: Scorer | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
) -> AbstractContextManager[object]:
    """Makes a loaded model attend through kvskim, in place of any earlier policy.

    In a `with` statement, the model gets back what it had before at the end of the block.

    With no policy, it is that in KVSKIM_POLICY, or else dense. Under a policy that evicts, `scorer`
    can rank the rows: it returns scores[KV heads, rows], and the highest are kept. Only `kvzip`
    needs the tokenizer, and without it loads the one that the model was saved with.
    """
    _check_version()
    from ._transformers.model import attach

    return attach(model, policy, scorer, tokenizer)


def disable(model: "Module") -> None:
    """Gives the model its own attention and cache back, if it was enabled."""
    _check_version()
    from ._transformers.model import detach

    detach(model)


def counters(model: "Module") -> Counters:
    """The counts since `enable`, and the bytes of the cache as the latest forward pass left it."""
    _check_version()
    from ._transformers.model import settings_of

    return settings_of(model).counters()


def save(cache: "DynamicCache", path: str | PathLike[str]) -> None:
    """Writes a cache that kvskim has filled to a safetensors file, as it is held.

    The cache is unchanged, and if the call fails, so is an earlier file at the path.
    """
    _check_version()
    from ._transformers.saved import save_cache

    save_cache(cache, path)


def load(path: str | PathLike[str], model: "Module") -> "DynamicCache":
    """A saved cache, for the same model. Enable the policy that it was saved under first."""
    _check_version()
    from ._transformers.saved import load_cache

    return load_cache(path, model)


def evaluate(
    model: "Module",
    tokenizer: "PreTrainedTokenizerBase",
    policies: str | Iterable[str | tuple[str, Scorer]],
    length: int | None = None,
    contexts: int | None = None,
    *,
    tasks: str | Iterable[str] | None = None,
    seed: int | None = None,
    order: str | None = None,
    sample: int | None = None,
    text: str | PathLike[str] | None = None,
    squad: str | PathLike[str] | None = None,
    cases: str | PathLike[str] | None = None,
    add_task: str | PathLike[str] | None = None,
    html: str | PathLike[str] | None = None,
    timing: bool = True,
    scorer: Scorer | None = None,
) -> dict[str, Any]:
    """Judges policies as `kvskim eval` does, and returns what its --json prints.

    The arguments are its options of the same names. A pair of a policy and a scorer is judged under
    the scorer's name, and `scorer` pairs with every other policy that evicts. Progress and the
    tables go to stderr, and the model is left as it was.
    """
    _check_version()
    from ._eval.in_process import run

    options = {
        "length": length,
        "contexts": contexts,
        "tasks": tasks if tasks is None or isinstance(tasks, str) else ",".join(tasks),
        "seed": seed,
        "order": order,
        "sample": sample,
    }
    # In full, since "-" would be standard input.
    files = {"text": text, "squad": squad, "cases": cases, "add-task": add_task, "html": html}
    options |= {name: abspath(path) for name, path in files.items() if path is not None}
    listed: list[str | tuple[str, Scorer]] = (
        [policies] if isinstance(policies, str) else list(policies)
    )
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return run(model, tokenizer, listed, words + ["--no-timing"] * (not timing), scorer)
