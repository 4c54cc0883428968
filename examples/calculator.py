"""An environment with one tool. The experiment `calculator` trains with it."""

import operator
import re

_SUM = re.compile(r"(\d{1,20})\s*([-+*])\s*(\d{1,20})")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_INSTRUCTIONS = "First write only the sum, like 12*34, and a calculator replies. Then write only the result."


class Calculator:
    def reset(self, prompt: list[dict], row: dict) -> list[dict]:
        self.used = False
        return [
            {"role": "system", "content": _INSTRUCTIONS},
            {"role": "user", "content": row["metadata"]["expression"]},
        ]

    def step(self, text: str) -> tuple[str | None, float]:
        """The model's text is matched against a pattern, and never evaluated."""
        if self.used or not (call := _SUM.search(text)):
            return None, 0.0
        self.used = True
        return str(_OPERATIONS[call[2]](int(call[1]), int(call[3]))), 0.1
