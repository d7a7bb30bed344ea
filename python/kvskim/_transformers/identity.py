"""What a saved cache knows of its model: all that decides the rows, and not where the model lies.

Saved files hold these descriptions, so a later release must describe the same model the same way.
"""

import hashlib
import json
import re
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from .._errors import UnsupportedError

_NO_EFFECT = re.compile(
    r"_.*|architectures|(torch_)?dtype|transformers_version|use_cache|return_dict|output_.*"
    r"|.*_token_ids?|id2label|label2id|problem_type|initializer_range|.*(dropout|pdrop)"
)
_RUN_WORDS = 64


def bytes_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _digest(name: str, tensor: torch.Tensor) -> str:
    """Of every byte. Short runs are summed first, since hashing all takes many times as long."""
    if type(tensor) is not torch.Tensor or tensor.is_meta:
        raise UnsupportedError(f"kvskim cannot read the weight {name}, to tell the model by it")
    own = bytes_of(tensor)
    whole = len(own) - len(own) % (8 * _RUN_WORDS)
    sums = own[:whole].view(np.uint64).reshape(-1, _RUN_WORDS).sum(1)
    # Versions of transformers rename weights, but keep their layers' numbers.
    numbers = re.findall(r"\b\d+\b", name)
    return f"{numbers}{hashlib.sha256(sums.tobytes() + own[whole:].tobytes()).hexdigest()}"


def identify(decoder: PreTrainedModel) -> dict[str, Any]:
    config = json.loads(decoder.config.to_json_string(use_diff=False))
    weights = [_digest(*item) for item in decoder.state_dict().items() if torch.is_tensor(item[1])]
    adapters = {
        repr((own.active_adapters, own.disable_adapters, getattr(own, "scaling", None)))
        for own in decoder.modules()
        if hasattr(own, "adapter_layer_names")  # PEFT's
    }
    # A cast of the model rounds them. Dynamic ropes change the other buffer as they run.
    frequencies = {
        tuple(own.tolist()) for name, own in decoder.named_buffers() if "original_inv_freq" in name
    }
    return {
        "name": decoder.config.name_or_path or type(decoder).__name__,
        "transformers": transformers.__version__,
        "dtype": str(decoder.dtype),
        "config": {key: config[key] for key in config if not _NO_EFFECT.fullmatch(key)},
        "frequencies": [number for own in sorted(frequencies) for number in own],
        "adapters": sorted(adapters),
        "weights": hashlib.sha256("".join(sorted(weights)).encode()).hexdigest(),
    }


def difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    """The first thing in which the models differ, to end a message."""
    then, now = ({"dtype": each["dtype"]} | each["config"] for each in (saved, own))
    # Another version of transformers has other keys.
    keys = {*then, *now} if saved["transformers"] == own["transformers"] else {*then} & {*now}
    for key in sorted(keys, key=lambda key: (key != "model_type", key)):
        if then.get(key) != now.get(key):
            return f"whose {key} was {then.get(key)}; this model's is {now.get(key)}"
    old, new = saved["frequencies"], own["frequencies"]
    if len(old) != len(new) or not np.allclose(old, new, rtol=1e-5, atol=0):  # CPUs round apart
        return "whose rotary frequencies were not this model's; a cast such as model.to rounds them"
    differing = [key for key in ("adapters", "weights") if saved[key] != own[key]]
    return f"whose {differing[0]} were not this model's" if differing else None
