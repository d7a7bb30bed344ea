"""Waits for the import of llama-cpp-python, and costs any other program next to nothing."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from os.path import dirname
from types import ModuleType


class BindingsLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = "kvskim_llama_cpp"
        adapter = ModuleType(name)
        adapter.__file__ = f"{dirname(__file__)}/{name}.py"
        SourceFileLoader(name, adapter.__file__).exec_module(adapter)
        adapter.Adapter(module)


class BindingsFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "llama_cpp.llama_cpp" else None
        if spec and spec.origin:
            spec.loader = BindingsLoader(name, spec.origin)
        return spec
