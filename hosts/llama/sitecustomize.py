"""`kvskim exec` puts this on PYTHONPATH, to turn on flash attention in llama-cpp-python.

That package turns it off by default, and calls libllama past any preloaded library.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from os.path import dirname
from types import ModuleType
from typing import Any


def allow_flash_attention(bindings: Any) -> None:
    make_context = bindings.llama_init_from_model

    def llama_init_from_model(model: Any, given: Any) -> Any:
        parameters = type(given).from_buffer_copy(given)
        if parameters.flash_attn_type == bindings.LLAMA_FLASH_ATTN_TYPE_DISABLED:
            parameters.flash_attn_type = bindings.LLAMA_FLASH_ATTN_TYPE_AUTO
        return make_context(model, parameters)

    bindings.llama_init_from_model = llama_init_from_model
    # This loads the plug-in. Llama(verbose=False) would do so with stderr closed to any refusal.
    bindings.llama_backend_init()


class BindingsLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        allow_flash_attention(module)


class BindingsFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "llama_cpp.llama_cpp" else None
        if spec and spec.origin:
            spec.loader = BindingsLoader(name, spec.origin)
        return spec


def run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, BindingsFinder())
run_the_hidden_sitecustomize()
