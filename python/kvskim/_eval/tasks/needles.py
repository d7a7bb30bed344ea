"""Tasks that ask for a value by its key, in prose, in noise or among look-alikes."""

from itertools import count

from .haystack import BYTES_PER_TOKEN, Haystack, next_boundary
from .seeded import ADJECTIVES, ATTRIBUTES, NOUNS, PAIRS, SURNAMES, pair

SCORED_TOKENS = 512
SCORED_BYTES = SCORED_TOKENS * BYTES_PER_TOKEN
INSTRUCTION = "Some facts are hidden in the text below. Remember them.\n\n"


def _hide(hay: Haystack, task: str, subject: str, value: str, end: str = " ") -> None:
    hay.plant(f"The {subject} is {value}.{end}")
    hay.ask(f"What is the {subject}?", f"The {subject} is", [value], task=task)


def plant_needles(hay: Haystack, task: str, numbers: int, uuids: int) -> None:
    """Each is the only sentence about its place and its kind of number."""
    places, kinds = hay.random.words(NOUNS), hay.random.words(ATTRIBUTES)
    for i in range(hay.share(numbers) + hay.share(uuids)):
        if i < hay.share(numbers):
            _hide(hay, task, f"{kinds[i]} number of the {places[i]}", hay.random.number())
        else:
            _hide(hay, "needle-uuid", f"{kinds[i]} UUID of the {places[i]}", hay.random.uuid())


def _plant_keys(hay: Haystack) -> None:
    """These differ only in the name."""
    names, values = hay.random.words(SURNAMES), []
    for i in range(hay.share(24)):
        values.append(hay.random.number())
        _hide(hay, "multi-key", f"secret code of {names[i]}", values[i])
        if i % 6 == 1:
            hay.ask(
                f"What are the secret codes of {names[i - 1]} and {names[i]}?",
                f"The secret code of {names[i - 1]} is",
                values[-2:],
                f" {values[i - 1]} and the secret code of {names[i]} is {values[i]}",
                "multi-query",
            )


def _plant_values(hay: Haystack) -> None:
    for kind in ["winning lottery", "lost luggage", "stolen banknote"][: hay.share(3)]:
        values = []
        for part in range(2):
            values.append(hay.random.number())
            hay.plant(f"One of the {kind} numbers is {values[-1]}. ", part, 2)
        question, lead = f"What are the two {kind} numbers?", f"The two {kind} numbers are"
        hay.ask(question, lead, values, f" {values[0]} and {values[1]}", "multi-value")


def _plant_variables(hay: Haystack) -> None:
    """The reply has to name each link on the way to the number."""
    for _ in range(hay.share(6)):
        chain = [hay.random.number()]
        for part in range(3):
            chain.append(hay.random.letters(4))
            hay.plant(f"VAR {chain[-1]} = {chain[-2]}. ", part, 3)
        number, first, second, last = chain
        hay.ask(
            f"Follow the assignments from VAR {last} until you reach a number.",
            f"VAR {last} =",
            chain[:3],
            f" {second}. VAR {second} = {first}. VAR {first} = {number}",
            "variables",
        )


def make_prose(hay: Haystack) -> None:
    """The filler leads up to a passage that is scored. A short text comes round again in the
    filler, but the passage never does, or the model could copy it."""
    prose = hay.prose.encode()
    start = next_boundary(prose, hay.random.below(len(prose) - SCORED_BYTES), b" ")
    start -= prose[start - 1 : start] == b" "
    end = next_boundary(prose, min(start + SCORED_BYTES, len(prose)), b" ")
    passage = hay.chat.encode(prose[start:end].decode())
    hay.context.continuation = passage[: hay.share(SCORED_TOKENS) + 1]
    hay.opening = INSTRUCTION
    while hay.wants_filler:
        hay.fill(f"{prose[end:].decode()}\n{prose[:start].decode()}")
    plant_needles(hay, "needle-prose", 24, 3)
    _plant_keys(hay)
    _plant_values(hay)


def make_noise(hay: Haystack) -> None:
    hay.opening = INSTRUCTION
    while hay.wants_filler:
        hay.fill("The tide comes in. The tide goes out. A gull sits on the wall. Nothing is new. ")
    plant_needles(hay, "needle-noise", 32, 4)
    _plant_keys(hay)
    _plant_variables(hay)


def make_records(hay: Haystack) -> None:
    """Nothing but look-alikes: the filler's keys are made of the same words as those asked for."""
    first, second = hay.random.words(ADJECTIVES), hay.random.words(NOUNS)
    numbers = hay.share(56)
    asked = numbers + hay.share(8)
    hay.opening, hay.separator = "Below is a list of codes. Remember them.\n\n", "\n"
    for i in count():
        if i >= asked and not hay.wants_filler:
            break
        key = i if i < asked else asked + hay.random.below(PAIRS - asked)
        uuid = i >= numbers if i < asked else i % 8 == 0
        value = hay.random.uuid() if uuid else hay.random.number()
        subject = f"{'UUID' if uuid else 'code'} of the {' '.join(pair(first, second, key))}"
        if i < asked:
            _hide(hay, "records-uuid" if uuid else "records", subject, value, "\n")
        else:
            hay.fill(f"The {subject} is {value}.\n")
