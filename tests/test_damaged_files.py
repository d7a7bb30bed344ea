"""Whatever damage a user's file has, `eval` reads it or refuses it in one line."""

import json
import random

import pytest
from kvskim import ArgumentError
from kvskim._chat import Chat
from kvskim._eval import suite
from kvskim._eval.options import parse

WORDS = [*'"\\,:[]{} \n\r|\0é\ufeff🙂', "[]", "{}", '""', "null", "1e999", "\\u0000", "\\ud800"]
WORDS += ['"answers":[],', '"context":" ",', '"qas":[],', "[" * 5000, "9" * 5000]
CASE = json.dumps({"context": "Ada signed it.", "question": "Who?", "answers": ["Ada", "A."]})
QUESTIONS = [{"question": "Who?", "answers": [{"text": "Ada"}]}, {"question": "?", "answers": []}]
SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "Ada signed it.", "qas": QUESTIONS}]}]})


class Characters(Chat):
    def __init__(self):
        self.opening, self.closing = [1], [2]

    def encode(self, text):
        return [*text.encode().decode().encode("utf-32-le")[::4]]

    def decode(self, ids):
        return bytes(ids).decode("latin-1")


def damaged(text, chance):
    data = bytearray(text.encode())
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        new = chance.choice([chance.choice(WORDS).encode(), b"", bytes([chance.randrange(256)])])
        data[at : at + chance.randrange(3)] = new
    return data


@pytest.mark.parametrize(
    ("option", "text", "tries"),
    [
        ("--cases", f"{CASE}\n{CASE}", 500),
        ("--squad", SQUAD, 500),
        *(("--text", piece * 3000, 12) for piece in ("It rained. ", "nospace", "雨", "a \n")),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, option, text, tries):
    path, chance, read = tmp_path / "input", random.Random(0), 0
    options = parse([option, str(path), "-l", "8192", "--contexts", str(int(option == "--text"))])
    for options.seed in range(tries):
        path.write_bytes(damaged(text + "\n" * 9, chance))
        try:
            contexts = suite.build(Characters(), 8192, options)
        except ArgumentError as error:
            assert "input" in str(error) and len(str(error).splitlines()) == 1
            assert len(str(error)) < 300 + len(str(path))
        else:
            read += 1
            assert all(own.cases and len(own.tokens) + own.reserve <= 8192 for own in contexts)
    assert tries / 20 < read < tries
