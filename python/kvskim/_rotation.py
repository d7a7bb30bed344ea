from collections.abc import Sequence
from ctypes import c_float, pointer
from typing import NamedTuple

from . import _native
from ._context import int32


class Rotation(NamedTuple):
    """A rotary embedding: pair i turns by frequencies[i] radians for each position.

    A pair is channels i and i + len(frequencies) after first_channel, or two neighbours if
    `interleaved`. With no frequencies, nothing turns.
    """

    frequencies: Sequence[float] = ()
    interleaved: bool = False
    first_channel: int = 0


def set_rotation(batch: _native.Batch, rotation: Rotation | None) -> None:
    if rotation is not None:
        pairs = len(rotation.frequencies)
        frequencies = (c_float * pairs)(*rotation.frequencies)
        first = int32("first_channel", rotation.first_channel)
        batch.rotation = pointer(_native.Rotation(frequencies, first, pairs, rotation.interleaved))
