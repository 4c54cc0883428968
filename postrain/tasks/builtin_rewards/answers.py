"""Reads answers as text: what follows the reasoning, and which number a spelling stands for."""

import re
from decimal import MAX_PREC, Context, Decimal
from fractions import Fraction
from math import gcd
from numbers import Number
from typing import Any

_OPEN = "<think>"
_CLOSE = "</think>"
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))")
POWER_OF_TEN = r"\s*(?:\\times|\\cdot|[*x\u00d7\u00b7])\s*10\^(?:\{([-+]?\d{1,6})\}|([-+]?\d{1,6}))"
# A leading zero makes a code or a string of bits, in which it matters.
_DECIMAL = re.compile(
    r"([-+]?(?=\.?\d)(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)?(?:\.\d+)?)" rf"(?:[eE]([-+]?\d{{1,6}})|{POWER_OF_TEN})?"
)
_FRACTION = re.compile(r"([-+]?)(?:([1-9]\d{0,99})/([1-9]\d{0,99})|\\[dt]?frac\{(\d{1,99})\}\{([1-9]\d{0,99})\})")


def after_reasoning(text: str, starts_in_reasoning: bool = False) -> str | None:
    """Returns what follows the last reasoning block, or None if that block is never closed."""
    _, closed, rest = text.rpartition(_CLOSE)
    if _OPEN in rest or (starts_in_reasoning and not closed):
        return None
    return rest.lstrip() if closed else rest


def final_line(text: str) -> str:
    """Returns what follows four number signs on the last line, where GSM8K has its answer, or else the whole text."""
    match = re.search(r"####([^\n]*)$", text.strip())
    return (match[1] if match else text).strip()


def decimal_of(value: Any) -> Decimal:
    """Returns all the digits that a number prints with, without trailing zeros."""
    return Decimal(str(value)).normalize(Context(prec=MAX_PREC))


def references(answer: Any) -> list[str]:
    """Returns the texts that a row's answer stands for.

    A float has the digits that its file has. Its last two may be the noise of arithmetic, as in 0.30000000000000004, so
    it also stands for its first 15.
    """
    if answer is None or isinstance(answer, list | dict) or (isinstance(answer, Number) and answer != answer):
        raise ValueError(f"this reward needs one answer for each completion, not {answer!r:.60}")
    if not isinstance(answer, float):
        return [final_line(str(answer))]
    written = decimal_of(answer)
    may_be_noisy = not answer.is_integer() and written == decimal_of(float(answer))
    rounded = decimal_of(f"{answer:.15g}") if may_be_noisy else written
    return [f"{each:f}" for each in dict.fromkeys([written, rounded])]


def plain_digits(text: str) -> str:
    """Replaces typeset minus signs and thousands separators with those of a keyboard."""
    return _THOUSANDS.sub(",", text).replace("\u2212", "-")


def number(text: str) -> Decimal | Fraction | None:
    """Returns the exact value of a text that is one number. A fraction that could be reduced is still a sum to do."""
    text = plain_digits(text.strip())
    if match := _DECIMAL.fullmatch(text):
        digits, *exponents = filter(None, match.groups())
        return Decimal("e".join([digits.replace(",", ""), *exponents]))
    if match := _FRACTION.fullmatch(text):
        numerator, denominator = map(int, filter(None, match.groups()[1:]))
        if gcd(numerator, denominator) == 1 and denominator > 1:
            return Fraction(-numerator if match[1] == "-" else numerator, denominator)
    return None


def same_number(one: str, other: str) -> bool:
    value = number(one)
    return value is not None and value == number(other)
