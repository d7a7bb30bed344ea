"""Downloads ORG/NAME[:TYPE] from Hugging Face, and prints a GGUF or a folder to convert."""

import re
import sys
from pathlib import PurePosixPath

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

PREFERRED_TYPES = ("Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16")
CONVERTED_TYPE = "Q8_0"
WEIGHT_PATTERNS = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
# Projectors, draft heads and importance matrices. A model's own name may hold such a word too, as
# in Model-MTP-Q8_0.gguf or model-imatrix-Q4_0.gguf, so they count only at a name's start or end.
SIDE_FILE = re.compile(
    r"mmproj|^(mtp|eagle3|dflash|dspark|imatrix)[-_.]|[-_.]imatrix\.gguf$", re.IGNORECASE
)
PART = re.compile(r"-\d+-of-(\d+)\.gguf$")

Models = dict[str, list[str]]


def whole_models(files: list[str]) -> Models:
    """Each model's files, first part first, by its path less the part's number."""
    models: Models = {}
    for path in sorted(files):
        if path.endswith(".gguf") and not SIDE_FILE.search(PurePosixPath(path).name):
            models.setdefault(PART.sub("", path), []).append(path)
    return {
        name: parts
        for name, parts in models.items()
        if len(parts) == (int(found[1]) if (found := PART.search(parts[0])) else 1)
    }


def of_type(models: Models, kind: str) -> list[str]:
    """The plainest name wins: model-Q4_K_M over model-UD-Q4_K_M, and never Q4_0_4_4 for Q4_0."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(kind)}(?![a-z0-9_])", re.IGNORECASE)
    names = sorted(filter(word.search, models), key=len)
    return models[names[0]] if names else []


def pick(models: Models, kind: str) -> list[str]:
    for each in [kind] if kind else PREFERRED_TYPES:
        if parts := of_type(models, each):
            return parts
    return next(iter(models.values())) if len(models) == 1 and not kind else []


def fetch(model: str) -> str:
    repository, _, kind = model.partition(":")
    files = huggingface_hub.list_repo_files(repository)
    source, models = repository, whole_models(files)
    if not models:
        # Publishers often keep ready GGUFs beside the weights, which saves installing PyTorch.
        source = f"{repository}-GGUF"
        try:
            models = whole_models(huggingface_hub.list_repo_files(source))
        except HfHubHTTPError:
            models = {}
    if parts := pick(models, kind):
        first, *_ = [huggingface_hub.hf_hub_download(source, part) for part in parts]
        return first
    has_weights = any(name.endswith(".safetensors") for name in files)
    if has_weights and kind.upper() in ("", CONVERTED_TYPE):
        return huggingface_hub.snapshot_download(repository, allow_patterns=WEIGHT_PATTERNS)
    if models:
        raise FileNotFoundError(f"choose with {repository}:TYPE; {source} has {', '.join(models)}")
    raise FileNotFoundError(
        f"it has no GGUF, and its weights can be converted only to {CONVERTED_TYPE}"
        if has_weights
        else "it has neither a whole GGUF model nor safetensors weights"
    )


def main() -> None:
    model = sys.argv[1]
    try:
        print(fetch(model))
    except OSError as error:
        sys.exit(f"kvskim: cannot fetch {model}: {' '.join(str(error).split())}")


if __name__ == "__main__":
    main()
