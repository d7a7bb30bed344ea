"""Seeded words and numbers for the tasks."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import TypeVar

Item = TypeVar("Item")

ADJECTIVES = """amber ancient bitter black blue brave bright broad brown calm clever cold crimson
    dark deep dusty eager early faint fancy fierce gentle golden grand green grey happy heavy hidden
    hollow humble icy jolly keen lazy little lively lonely loud lucky merry mighty misty narrow
    noble pale plain proud purple quick quiet rapid rough round rusty silent silver sleepy smooth
    stormy sunny tall tidy wild"""
NOUNS = """anchor archive bakery barn bridge cabin canal castle cellar chapel clinic college cottage
    dairy depot dock engine factory farm ferry forge fountain gallery garage garden harbor hospital
    hotel kitchen laboratory library lighthouse market mill mine museum nursery observatory office
    orchard palace pharmacy pier prison quarry railway reactor restaurant school shipyard stable
    stadium station studio tavern telescope temple theatre tower tunnel vault vineyard warehouse
    workshop"""
SURNAMES = """Abbott Adler Baker Barnes Bishop Brooks Burke Carter Chen Cole Cruz Dawson Diaz Dixon
    Ellis Evans Fisher Fleming Foster Garcia Gibson Grant Gupta Hansen Harper Hayes Holmes Ibrahim
    Jensen Jordan Kaplan Keller Khan Kim Lambert Larson Lopez Marsh Meyer Morgan Murphy Nash Nguyen
    Novak Olsen Ortiz Palmer Patel Porter Quinn Reyes Rossi Santos Schmidt Silva Singh Suzuki Tanaka
    Turner Vargas Wagner Walsh Weber Young"""
ATTRIBUTES = """access account alarm approval archive audit badge barcode batch billing booking
    budget cargo catalog claim contract customs delivery deposit dispatch district entry export
    filing freight gate grant import inspection insurance inventory invoice lease ledger licence
    loan lock mailbox meter order parcel patent payroll pension permit postal project radio receipt
    registry repair route safety serial service shipment supplier survey tax ticket tracking
    transfer voucher warranty"""
WORDS = 64  # in each of those
PAIRS = WORDS * WORDS


def pair(first: list[str], second: list[str], number: int) -> tuple[str, str]:
    """A different two for each number below PAIRS. Neighbouring numbers share no word."""
    return first[number % WORDS], second[(number + number // WORDS) % WORDS]


class Seeded:
    """SplitMix64, so that a seed gives the same contexts with any Python and any release."""

    def __init__(self, seed: int) -> None:
        self._state = seed

    @classmethod
    def for_context(cls, seed: int, number: int) -> "Seeded":
        return cls(cls(seed << 32 | number % 2**32).bits())

    def bits(self) -> int:
        bits = self._state = (self._state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    def below(self, limit: int) -> int:
        return self.bits() % limit

    def choice(self, items: Sequence[Item]) -> Item:
        return items[self.below(len(items))]

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        mixed = list(items)
        for last in range(len(mixed) - 1, 0, -1):
            pick = self.below(last + 1)
            mixed[pick], mixed[last] = mixed[last], mixed[pick]
        return mixed

    def words(self, listed: str) -> list[str]:
        return self.shuffled(listed.split())

    def number(self) -> str:
        return str(100000 + self.below(900000))

    def letters(self, count: int, alphabet: str = ascii_uppercase) -> str:
        return "".join(self.choice(alphabet) for _ in range(count))

    def uuid(self) -> str:
        parts = [self.letters(count, "0123456789abcdef") for count in (8, 4, 3, 3, 12)]
        return "{}-{}-4{}-a{}-{}".format(*parts)
