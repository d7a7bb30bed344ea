"""A llama-server's command line: the user's own, or ours for a model."""

import argparse
import os
import re
import shutil
from pathlib import Path

from .._errors import ArgumentError
from .._native import PREFIX
from .process import option_value


def _find(program: str) -> str:
    """As `kvskim exec` does, so that stock is the same program."""
    folders = [*os.get_exec_path(), str(PREFIX / "lib" / "kvskim" / "llama")]
    if found := shutil.which(program, path=os.pathsep.join(folders)):
        return found
    raise ArgumentError(
        f"there is no {program} in PATH. Install llama.cpp, as with `conda install -c conda-forge "
        "llama.cpp`, or give your server's command after --"
    )


def with_other_parts(model: Path) -> list[Path]:
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", model.name)
    if not split:
        return [model]
    numbers = range(1, int(split[2]) + 1)
    return [model.with_name(f"{split[1]}-{i:05}-of-{split[2]}.gguf") for i in numbers]


class LlamaCommand:
    def __init__(self, options: argparse.Namespace) -> None:
        self.given = list(options.server or ["llama-server", "-m", options.model])
        if options.cache_type not in (None, self.cache_type):
            self.given += ["-ctk", options.cache_type, "-ctv", options.cache_type]
        self.words = [_find(self.given[0]), *self.given[1:]]
        if options.threads:
            self.words += ["-t", str(options.threads)]
        if not options.server:
            self.words += ["-dev", "none", "-fit", "off"]
            try:
                open(options.model, "rb").close()
            except OSError as error:
                raise ArgumentError(f"cannot read {options.model}: {error.strerror}") from None

    def value(self, variable: str, *flags: str) -> str | None:
        """Of an option, which llama.cpp also takes from a variable."""
        return option_value(self.given, *flags) or os.environ.get(f"LLAMA_ARG_{variable}")

    @property
    def cache_type(self) -> str:
        keys = self.value("CACHE_TYPE_K", "-ctk", "--cache-type-k") or "f16"
        values = self.value("CACHE_TYPE_V", "-ctv", "--cache-type-v") or "f16"
        return keys if keys == values else f"{keys} and {values}"

    @property
    def has_16_bit_cache(self) -> bool:
        return self.cache_type in ("f16", "bf16")

    @property
    def sets_context(self) -> bool:
        return self.value("CTX_SIZE", "-c", "--ctx-size") is not None
