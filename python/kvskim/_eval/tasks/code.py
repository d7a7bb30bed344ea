"""What agents depend on: copying code exactly, and calling a tool that was defined long before."""

from itertools import count
from string import ascii_lowercase

from .haystack import Haystack
from .seeded import ADJECTIVES, ATTRIBUTES, NOUNS, PAIRS, Seeded, pair

COPIED_TOKENS = 256
_VARIABLES = ("total", "count", "limit", "offset", "weight", "score")


def _statement(random: Seeded) -> str:
    a, b = random.choice(_VARIABLES), random.choice(_VARIABLES)
    field, number = random.choice(ATTRIBUTES.split()), 2 + random.below(998)
    forms = (
        f'    {a} = row["{field}"] * {number}\n',
        f"    {a} += max({b}, {number})\n",
        f'    if {a} > {number}:\n        {b} = len(row["{field}"])\n',
        f'    log("{field}", {a} // {number})\n',
    )
    return random.choice(forms)


def _body(seed: int, statements: int) -> str:
    random = Seeded(seed)
    return "".join(_statement(random) for _ in range(statements)) + "    return total"


def _add_functions(hay: Haystack) -> None:
    first, second = hay.random.words(ADJECTIVES), hay.random.words(NOUNS)
    asked = 1 if hay.length < 2048 else hay.share(6)
    for i in range(asked):
        name, seed = "_".join(pair(first, second, i)), hay.random.bits()
        size = next(n for n in count(1) if len(hay.chat.encode(_body(seed, n))) >= COPIED_TOKENS)
        lead, body = f"```python\ndef {name}(row):\n", _body(seed, size)
        hay.plant(f"def {name}(row):\n{body}\n\n")
        hay.ask(f"Copy the function {name} exactly.", lead, [lead + body], body, "copy")
    for i in count():
        if not hay.wants_filler:
            break
        name = "_".join(pair(first, second, asked + i % (PAIRS - asked)))
        hay.fill(f"def {name}(row):\n{_body(hay.random.bits(), size)}\n\n")


def _add_tools(hay: Haystack) -> None:
    """The parameter's name can be known only from the schema."""
    places, kinds = hay.random.words(NOUNS), hay.random.words(ATTRIBUTES)
    hay.opening += "You can call these tools:\n"
    for i in range(hay.share(10)):
        tool, parameter = (
            f"open_{places[i]}",
            f"{kinds[i]}_{hay.random.letters(2, ascii_lowercase)}",
        )
        value = hay.random.number()
        schema = f'{{"{parameter}": {{"type": "integer"}}}}'
        hay.opening += f'{{"name": "{tool}", "parameters": {schema}}}\n'
        question = f"Call the tool {tool}, with its parameter set to {value}. Reply in JSON."
        lead, rest = f'{{"name": "{tool}", "arguments": {{"', f'{parameter}": {value}}}}}'
        hay.ask(question, lead, [lead + rest], rest, "tool-call")


def make_code(hay: Haystack) -> None:
    _add_tools(hay)
    hay.opening += "\nThis is a Python file:\n\n"
    hay.separator = "\n\n"
    _add_functions(hay)
