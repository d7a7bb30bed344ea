"""Downloads ORG/NAME[:TYPE] from Hugging Face, and prints a GGUF or a folder to convert."""

import re
import sys

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

PREFERRED_TYPES = ("Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16")
CONVERTED_TYPE = "Q8_0"
WEIGHT_PATTERNS = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
# Projectors, draft heads and importance matrices.
SIDE_WORDS = "mtp|eagle3|dflash|dspark|imatrix"
SIDE_FILE = re.compile(rf"mmproj|(^|/)({SIDE_WORDS})[-_.]|imatrix\.gguf$", re.IGNORECASE)
# A model's own name may hold such a word too, as in Model-MTP-Q8_0.gguf.
MAYBE_SIDE_FILE = re.compile(SIDE_WORDS, re.IGNORECASE)
PART = re.compile(r"-\d+-of-(\d+)\.gguf$")

Models = dict[str, list[str]]


def whole_models(files: list[str], convertible: bool) -> Models:
    """Each model's files, first part first, by its path less the part's number."""
    ggufs = [
        path for path in sorted(files) if path.endswith(".gguf") and not SIDE_FILE.search(path)
    ]
    certain = [path for path in ggufs if not MAYBE_SIDE_FILE.search(path)]
    models: Models = {}
    for path in certain if certain or convertible else ggufs:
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


def pick(models: Models, kind: str, convertible: bool) -> list[str]:
    for each in [kind] if kind else PREFERRED_TYPES:
        if parts := of_type(models, each):
            return parts
    return next(iter(models.values())) if len(models) == 1 and not (kind or convertible) else []


def fetch(model: str) -> str:
    repository, _, kind = model.partition(":")
    files = huggingface_hub.list_repo_files(repository)
    has_weights = any(name.endswith(".safetensors") for name in files)
    convertible = has_weights and kind.upper() in ("", CONVERTED_TYPE)
    source, models = repository, whole_models(files, convertible)
    if not models:
        # Publishers often keep ready GGUFs beside the weights, which saves installing PyTorch.
        source = f"{repository}-GGUF"
        try:
            models = whole_models(huggingface_hub.list_repo_files(source), convertible)
        except HfHubHTTPError:
            models = {}
    if parts := pick(models, kind, convertible):
        first, *_ = [huggingface_hub.hf_hub_download(source, part) for part in parts]
        return first
    if convertible:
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
