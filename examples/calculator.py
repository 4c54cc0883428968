"""An environment with one tool. The experiment `calculator` trains with it."""

import operator
import re

_SUM = re.compile(r"(\d{1,20})\s*([-+*])\s*(\d{1,20})")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_INSTRUCTIONS = "Repeat the user's expression, and nothing else. A tool replies with its value. Then repeat that value."


class Calculator:
    def reset(self, prompt: list[dict], row: dict) -> list[dict]:
        self.expression = row["metadata"]["expression"]
        self.used = False
        return [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": self.expression}]

    def step(self, text: str) -> tuple[str | None, float]:
        """The model's text is matched against a pattern, and never evaluated. The right call earns a little."""
        if self.used or not (call := _SUM.search(text)):
            return None, 0.0
        self.used = True
        value = _OPERATIONS[call[2]](int(call[1]), int(call[3]))
        return str(value), 0.1 * (" ".join(call.groups()) == self.expression)
