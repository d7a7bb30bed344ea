"""Finished measurements, kept so that a run can go on from them. The folder is only a cache."""

import gzip
import hashlib
import json
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._errors import ArgumentError


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Results:
    """With no fingerprint they stay in memory."""

    def __init__(self, folder: Path, fingerprint: str | None) -> None:
        self.folder = folder / "results" / digest(fingerprint) if fingerprint else None
        self._known: dict[str, Any] = {}
        if self.folder:
            for own in (folder, self.folder.parent, self.folder):
                own.mkdir(0o700, parents=True, exist_ok=True)

    def find(self, key: str) -> Any:
        """None if there is none, or its file is damaged, which gzip's checksum shows."""
        if key not in self._known:
            self._known[key] = None
            if self.folder:
                with suppress(OSError, EOFError, ValueError, zlib.error):
                    self._known[key] = json.loads(gzip.decompress((self.folder / key).read_bytes()))
        return self._known[key]

    def add(self, key: str, result: object) -> None:
        text = json.dumps(result)
        self._known[key] = json.loads(text)
        if not self.folder:
            return
        try:
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".part", delete=False) as file:
                file.write(gzip.compress(text.encode(), 1))
            os.replace(file.name, self.folder / key)
        except OSError as error:
            raise ArgumentError(f"cannot write in {self.folder}: {error.strerror}") from None
