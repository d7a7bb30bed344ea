"""A task of one's own: kvskim eval -m model.gguf -p auto --add-task examples/own_task.py"""

from typing import Any

CONTEXTS = 2


def make(hay: Any) -> None:
    """Is the later of two values remembered? They are hidden in the built-in novel."""
    hay.opening = "Some locks are named in the text below. Remember their latest codes.\n\n"
    for lock in ("gate", "cellar", "safe", "tower"):
        old, new = hay.random.number(), hay.random.number()
        hay.plant(f"The code of the {lock} is {old}. ", part=0, parts=2)
        hay.plant(f"The code of the {lock} was changed to {new}. ", part=1, parts=2)
        hay.ask(f"What is the code of the {lock} now?", f"The code of the {lock} is now", [new])
