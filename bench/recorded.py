"""Reads the attention calls that record_rows writes; see recorded.h. As a program, it copies three
of a file's calls to another, which is small enough to carry."""

import argparse
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER, MARK, QUERIES = struct.Struct("6i2f"), 0x31776F72, 512


class Call(NamedTuple):
    header: bytes
    scale: float
    keys: NDArray[np.float16]  # [tokens, heads, width]
    values: NDArray[np.float16]
    queries: NDArray[np.float32]  # [QUERIES, query heads, width]


def read_calls(path: Path) -> Iterator[Call]:
    with path.open("rb") as file:
        while header := file.read(HEADER.size):
            mark, _, tokens, heads, query_heads, width, scale, _ = HEADER.unpack(header)
            if mark != MARK:
                raise SystemExit(f"{path} is not from record_rows")
            keys, values = np.fromfile(file, np.float16, 2 * tokens * heads * width).reshape(
                2, tokens, heads, width
            )
            queries = np.fromfile(file, np.float32, QUERIES * query_heads * width)
            yield Call(header, scale, keys, values, queries.reshape(QUERIES, -1, width))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("copy", type=Path)
    options = parser.parse_args()
    calls = list(read_calls(options.rows))
    with options.copy.open("wb") as copy:
        for quarter in (1, 2, 3):
            call = calls[quarter * len(calls) // 4]
            copy.writelines([call.header, *(rows.tobytes() for rows in call[2:])])


if __name__ == "__main__":
    main()
