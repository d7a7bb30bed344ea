"""Downloads a model from Hugging Face, and prints a GGUF or a folder of weights to convert."""

import re
import sys

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

PREFERRED_TYPES = ("q8_0", "q4_k_m", "q4_0", "f16", "bf16", "")
WEIGHT_PATTERNS = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


def pick_gguf(files: list[str]) -> str | None:
    """The best whole model among the files: not a vision projector, nor one part of several."""
    whole = [
        name
        for name in sorted(files)
        if name.endswith(".gguf") and not re.search(r"mmproj|-\d+-of-\d+", name)
    ]
    return next((name for kind in PREFERRED_TYPES for name in whole if kind in name.lower()), None)


def fetch(model: str) -> str:
    files = huggingface_hub.list_repo_files(model)
    if gguf := pick_gguf(files):
        return huggingface_hub.hf_hub_download(model, gguf)
    # Publishers often keep a ready GGUF beside the weights, which saves installing PyTorch.
    try:
        if gguf := pick_gguf(huggingface_hub.list_repo_files(f"{model}-GGUF")):
            return huggingface_hub.hf_hub_download(f"{model}-GGUF", gguf)
    except HfHubHTTPError:
        pass
    if not any(name.endswith(".safetensors") for name in files):
        raise FileNotFoundError("it has neither a single-file GGUF nor safetensors weights")
    return huggingface_hub.snapshot_download(model, allow_patterns=WEIGHT_PATTERNS)


def main() -> None:
    model = sys.argv[1]
    try:
        print(fetch(model))
    except OSError as error:
        sys.exit(f"kvskim: cannot fetch {model}: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
