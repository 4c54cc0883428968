"""Writes a task that a small model cannot solve by learning a format: python examples/second_largest.py FOLDER"""

import json
import random
import sys
from itertools import permutations
from pathlib import Path

# After this exchange, Granite answers with a single digit from the start.
EXAMPLE = [{"role": "user", "content": "Which is the largest of 1, 2?"}, {"role": "assistant", "content": "2"}]


def row(digits: tuple[str, ...]) -> dict:
    question = {"role": "user", "content": f"Which is the second largest of {', '.join(digits)}?"}
    return {"prompt": [*EXAMPLE, question], "answer": sorted(digits)[-2]}


if __name__ == "__main__":
    numbers = list(permutations("0123456789", 5))
    random.Random(0).shuffle(numbers)
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, part in (("eval", numbers[:256]), ("train", numbers[256:4096])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(digits)) + "\n" for digits in part))
