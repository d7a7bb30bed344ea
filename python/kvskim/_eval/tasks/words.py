"""Tasks that need the whole context: which words of a kind come up most."""

from .haystack import Haystack
from .needles import plant_needles

_KINDS = {
    "animals": "tiger rabbit horse camel otter zebra wolf goat",
    "fruits": "apple mango cherry lemon peach grape melon banana",
    "metals": "iron copper zinc nickel tin cobalt platinum titanium",
    "countries": "Peru Kenya Norway Japan Canada Egypt Poland Nepal",
    "instruments": "piano violin flute drum harp guitar trumpet cello",
    "trees": "oak pine birch maple willow cedar elm spruce",
    "sports": "tennis rugby golf hockey boxing cricket rowing skiing",
    "planets": "Mercury Venus Earth Mars Jupiter Saturn Uranus Neptune",
}


def make_words(hay: Haystack) -> None:
    """Each line holds the same words in another order, so the ranks hold wherever it is cut."""
    line: list[str] = []
    for i, kind in enumerate(list(_KINDS)[: hay.share(len(_KINDS))]):
        ranked = hay.random.words(_KINDS[kind])
        if i % 2:
            repeats = (8, 8, 1, 1, 1, 1, 1, 1)
            question = f"Which two {kind} are repeated most in the list?"
            lead = f'The two {kind} that are repeated most are "'
            hay.ask(question, lead, ranked[:2], '" and "'.join(ranked[:2]), "common-words")
        else:
            repeats = (16, 8, 4, 2, 1, 1, 1, 1)
            question = f"Which of the {kind} is repeated most in the list?"
            lead = f'Of the {kind}, the one that is repeated most is "'
            hay.ask(question, lead, ranked[:1], ranked[0], "frequent-words")
        line += [word for word, times in zip(ranked, repeats, strict=True) for _ in range(times)]
    hay.opening = "Below is a list of words, with some facts among them. Remember both.\n\n"
    while hay.wants_filler:
        line = hay.random.shuffled(line)
        hay.fill(" ".join(line) + ". ")
    plant_needles(hay, "needle-noise", 32, 2)
