"""Turns LongEval's line retrieval into cases for `kvskim eval --cases`, on stdout.

LongEval asks for one line of each record. Any line can be asked for, so one reading serves many.
"""

import argparse
import json
import random
import re
from pathlib import Path

ENDING = "Now the record is over."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="such as LongEval's 300_lines.jsonl")
    parser.add_argument("--contexts", type=int, default=1)
    parser.add_argument("--questions", type=int, default=40, help="for each context")
    options = parser.parse_args()
    chooser = random.Random(1)
    for entry in options.file.read_text(encoding="utf-8-sig").splitlines()[: options.contexts]:
        record = json.loads(entry)["prompt"].partition(ENDING)[0] + ENDING
        lines = re.findall(r"^line (.+): REGISTER_CONTENT is <(\d+)>$", record, re.MULTILINE)
        for name, number in chooser.sample(lines, options.questions):
            question = f"Tell me what is the <REGISTER_CONTENT> in line {name}? I need the number."
            print(json.dumps({"context": record, "question": question, "answers": [number]}))


if __name__ == "__main__":
    main()
