"""The vLLM plug-in. vLLM calls `register` in each of its processes."""

import os


def register() -> None:
    if os.environ.get("KVSKIM_POLICY", "").strip():
        from .config import adopt_configs

        adopt_configs()
