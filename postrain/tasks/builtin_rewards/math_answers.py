"""Decides whether a text's last answer equals a reference. math-verify parses and compares what is picked out here."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from typing import Any

from postrain.tasks.builtin_rewards.answers import POWER_OF_TEN, decimal_of, final_line, number, plain_digits

_LIMIT_S = 5  # as math-verify has for each of its own steps
_LONGEST_NUMBER = 4000  # digits; Python reads no integer of more than 4,300

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_STATEMENT = re.compile(r"\banswer\b\**(?: is\b:?|:)[\s*]*", re.IGNORECASE)
# What follows a statement's start: a word, a formula or a number. `ends` is there if its sentence says no more.
_STATED = re.compile(
    r"(?:(?:actually|really|in fact) \**)?(?:"
    r"(?P<word>(?:[A-Z][a-z]*|yes|no|true|false)(?=\**(?:[.!]|,? not\b|$)))"
    r"|\$+(?P<dollars>[^$\n]{1,200})\$+(?!\d)|\\[(\[](?P<brackets>[\s\S]{1,200}?)\\[)\]]"
    r"|\$?(?P<bare>\(?-?(?:\d|\\(?!text)[a-z]).{0,200}?)(?=\**(?:[.!?;](?!\S)|,? \(?[a-z]{2}|$))"
    r")(?P<ends>\**(?: [a-z]+)?(?:[.!](?!\S)|,? not\b|$))?",
    re.MULTILINE,
)
_SUPPOSITION = re.compile(r"\b(?:if|whether|suppose) (?:\w+ ){0,2}$", re.IGNORECASE)
_RETRACTION = re.compile(r"\b(?:no[,.:!]|(?:wait|wrong|incorrect|actually|sorry|mistake|slip|oops)\b)", re.IGNORECASE)
_HEADING = re.compile(r"^#{4,}[ *]*(?:\d+[.)][ *]+[a-z]|(?:step|part|case) \d)(?!.*(?:answer|boxed)).*\Z", re.I | re.M)
_VALUE_START = re.compile(r"[-$\d]|\\[(\[]")
_LISTING = re.compile(r"(?:[\s$]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|(,|\band\b|\bor\b)|\w(?:_\w)?\s*=){0,40}")
_CORRECTION = re.compile(r"\b(?:no|not|wait|wrong|actually|instead|rather|sorry|mistake)\b", re.IGNORECASE)

_MANTISSA = r"(?<![\w.^/])\d+(?:\.\d+)?"
_E_NOTATION = re.compile(rf"{_MANTISSA}[eE][-+]?\d{{1,4}}(?!\w|\.\d)")
_TIMES_TEN = re.compile(_MANTISSA + POWER_OF_TEN)
_PERCENT = re.compile(r"(-?[\d,.]+)(?:\s|\\[,; ])*\\?%")
_PERCENT_SIGN = re.compile(r"(?:\\[,; ])?\\?%")
_UNIT = re.compile(r"\\\$|(?:\\[,; ])?\\text\{[^{}]*\}$|\^\\circ$")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")

_MARKUP = re.compile(r"\\(?:text|math|mbox|operatorname)(?:bf|rm|it|sf|tt|normal)?\b|\\[(),; ]|[{}$*~\"]")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_VERDICT = re.compile(r"(?:^|[.!?,:] |\b(?:is|or) )(yes|no|true|false)(?=$|[.,;:!]| or\b)")


def _boxes(text: str) -> list[tuple[str, str]]:
    """Returns the content of each outermost box that has any, with the text that follows it up to the next."""
    spans: list[tuple[int, int, int]] = []
    position = 0
    while box := _BOX.search(text, position):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        if depth:  # never closed, which matters only if it is the last
            position = max(each.start() for each in _BOX.finditer(text))
            if position == box.start():
                return [("", "")]
            continue
        position = brace.end()
        if text[box.end() : brace.start()].strip(" ."):  # an empty one repeats the instruction
            spans.append((box.start(), box.end(), brace.start()))
    ends = [start for start, _, _ in spans[1:]] + [len(text)]
    return [(text[left:right], text[right + 1 : end]) for (_, left, right), end in zip(spans, ends, strict=False)]


def _kind(answer: str) -> str:
    words = _words(answer).strip("() ")
    if words in _TRUTH:
        return "truth"
    if len(words) == 1 and words.isalpha():
        return "choice"
    return "words" if _WORDS.fullmatch(words) else "mathematics"


def _contradicts(stated: str, boxed: str) -> bool:
    """Whether a stated value is another of the box's kind, and not just its value as a decimal."""
    if _kind(stated) != _kind(boxed):
        return False
    rough = number(stated)
    exact = number(_UNIT.sub("", boxed))
    if not isinstance(rough, Decimal):
        return True
    if exact is None:
        return False
    places = -int(rough.as_tuple().exponent)
    if not 0 < places < _LONGEST_NUMBER or (isinstance(exact, Decimal) and abs(exact.adjusted()) > _LONGEST_NUMBER):
        return True
    return round(Fraction(exact), places) != rough


def _overruling(boxed: str, rest: str) -> str | None:
    """Returns the value of the last sentence that corrects or contradicts a box. `rest` is the text after the box."""
    retraction = _RETRACTION.search(rest)
    for statement in reversed(list(_STATEMENT.finditer(rest))):
        stated = _STATED.match(rest, statement.end())
        if not stated or _SUPPOSITION.search(rest, max(0, statement.start() - 40), statement.start()):
            continue
        value = stated["word"] or stated["dollars"] or stated["brackets"] or stated["bare"]
        if _kind(value) in {"truth", "words"} - {_kind(boxed)}:  # it answers a question of the model's own
            continue
        is_correction = retraction is not None and retraction.start() < stated.end()
        if is_correction or (stated["ends"] is not None and _contradicts(value, boxed)):
            return value
    return None


def _last_answer(text: str, in_parts: bool = False) -> str | None:
    """Returns the last boxed answer, or a plain statement that overrules it. None means that there is no box.

    Boxes that form a list are one answer. With `in_parts` that goes for boxes with a few words between them too.
    """
    if not (boxes := _boxes(text)):
        return None
    content, rest = boxes.pop()
    if stated := _overruling(content, rest):
        return stated
    parts = [content + ("\\%" if re.match(r"\$? ?\\?%", rest) else "")]
    for content, between in reversed(boxes):
        listed = (listing := _LISTING.fullmatch(between)) and listing[1]
        if not listed and not (in_parts and len(between) < 70 and not _CORRECTION.search(between)):
            break
        parts.insert(0, content)
    return ", ".join(dict.fromkeys(parts))


def _words(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split()).strip(" .!").replace(" - ", "-").casefold()


def _says(text: str, words: str) -> bool:
    """Whether the last answer is those words. Yes is the same as true, and no as false."""
    boxed = _last_answer(text)
    said = _words(_STATEMENT.split(final_line(text))[-1] if boxed is None else boxed)
    if words not in _TRUTH:
        formulas = re.findall(r"\$([^$]+)\$", text) if boxed is None else []
        return words in (said, said.partition(". ")[0], *map(_words, formulas[-1:]))
    verdicts = [_TRUTH[word] for word in _VERDICT.findall(said)]
    if boxed is None and not re.search(r"\b(?:yes|no|true|false),? or\b", said):
        verdicts = verdicts[-1:]
    return set(verdicts) == {_TRUTH[words]}


def _written_out(text: str) -> str:
    """Returns a number without separators or an exponent, and any other text as it is."""
    value = number(text)
    return f"{value:f}" if isinstance(value, Decimal) and abs(value.adjusted()) < _LONGEST_NUMBER else text


def _parse(text: str, e_notation: bool, in_parts: bool = False) -> list[Any]:
    from math_verify import parse

    if e_notation:
        text = _E_NOTATION.sub(lambda match: _written_out(match[0]), text)
    line = final_line(text)
    if line != text.strip() and (parsed := _parse(line, e_notation, in_parts)):
        return parsed
    if (boxed := _last_answer(text, in_parts)) is not None:
        if share := _PERCENT.fullmatch(boxed.strip()):  # math-verify reads a percent sign only outside LaTeX
            return parse(f"{share[1]}%")[:1]
        boxed = _written_out(boxed) if e_notation else boxed
        return parse(f"\\boxed{{{boxed}}}") if boxed else []
    # math-verify would prefer an early "final answer" to a later "answer".
    starts = [each.start() for each in _STATEMENT.finditer(text) if _VALUE_START.match(text, each.end())]
    return parse(_TIMES_TEN.sub(lambda match: _written_out(match[0]), text[max(starts, default=0) :]))


def _exact(value: Any) -> Any:
    """Replaces each decimal with the fraction that it stands for."""
    import sympy

    fractions = {each: sympy.Rational(*Decimal(str(each)).as_integer_ratio()) for each in value.atoms(sympy.Float)}
    if not fractions:
        return value
    with sympy.evaluate(False):
        return value.xreplace(fractions)


def _is_decimal(value: Any) -> bool:
    """Whether a number can be written in full, so that there is no excuse for rounding it."""
    value = value.doit()
    return bool(value.is_Rational) and pow(10, value.q.bit_length(), value.q) == 0


def _equal(gold: Any, said: Any) -> bool:
    """Compares two parsed answers. math-verify alone rounds to six places, and takes all tiny values for zero."""
    import sympy
    from math_verify import verify
    from math_verify.utils import timeout

    if isinstance(gold, str) or isinstance(said, str):
        return verify(gold, said)
    decimals = [[decimal_of(each) for each in side.atoms(sympy.Float)] for side in (gold, said)]
    places = [6, *(3 - each.adjusted() for side in decimals for each in side)]  # four digits of a small number
    if all(decimals):
        places += [-int(each.as_tuple().exponent) for side in decimals for each in side]
    values = [side.rhs if isinstance(side, sympy.Eq) else side for side in (gold, said)]
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in values):
        return verify(gold, said, float_rounding=max(places), numeric_precision=50)

    limited = timeout(_LIMIT_S)
    if verify(_exact(gold), limited(_exact)(said)):
        if any(value.has(sympy.UnevaluatedExpr) for value in values):  # 50% may stand for 50
            return True
        gap = limited(lambda: sympy.Add(_exact(values[0]), -_exact(values[1]), evaluate=False).evalf(30))()
        return not (gap.is_comparable and gap.is_finite and gap != 0)
    whole = [value for value, side in zip(values, decimals, strict=True) if not side]
    if len(whole) != 1 or not any(each for side in decimals for each in side):
        return False
    return verify(gold, said, float_rounding=max(places)) and not limited(_is_decimal)(whole[0])


def _judge(text: str, right: str) -> bool | None:
    """Returns None if the reference cannot be read."""
    text = _HEADING.sub("", plain_digits(text).rstrip())
    right = plain_digits(right)
    words = _words(_last_answer(right) or right)
    if _WORDS.fullmatch(words):
        if _says(text, words):
            return True
        # As a product of letters, a word would equal its anagrams. A hyphen may be a minus sign.
        may_be_formula = len(words) <= 3 or "$" in right or "-" in words or words == "infinity"
        if words in _TRUTH or "\\text" in right or not may_be_formula:
            return False
        return bool(_has_value(text, right))
    verdict = _has_value(text, right)
    if not verdict and "%" in text + right:  # either side may leave the sign out, as it would any unit
        return _has_value(_PERCENT_SIGN.sub("", text), _PERCENT_SIGN.sub("", right)) or verdict
    return verdict


def _has_value(text: str, right: str) -> bool | None:
    from math_verify.errors import TimeoutException
    from sympy import FiniteSet, Tuple

    bare = right.strip("$")
    if number(bare) is not None or _PERCENT.fullmatch(bare) or not (right.count("$") > 1 or _BOX.search(right)):
        right = f"\\boxed{{{bare}}}"
    readable = False
    for e_notation in (True, False) if _EULER.search(right) else (True,):  # 2e-1 may mean Euler's number
        gold = _parse(right, e_notation)
        readable |= bool(gold)
        in_parts = any(isinstance(each, FiniteSet | Tuple) for each in gold)
        readings = [_parse(text, e_notation, each) for each in {False, in_parts}]
        try:
            if any(_equal(one, other) for one in gold for said in readings for other in said):
                return True
        except (TimeoutException, ArithmeticError):  # the model wrote a number that is too large to work out
            return False
    return False if readable else None


class _Helper:
    """A process that judges for other threads. Only a main thread can be interrupted in a sum that never ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def judge(self, text: str, right: str) -> bool | None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command = [sys.executable, "-m", "postrain.tasks.builtin_rewards.math_answers"]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdin and self._process.stdout
            self._process.stdin.write(json.dumps([text, right]).encode() + b"\n")
            self._process.stdin.flush()
            if not (line := self._process.stdout.readline()):
                raise RuntimeError(f"The process that compares answers ended with status {self._process.wait()}.")
            return json.loads(line)


_helpers: dict[int, _Helper] = {}  # by process, since a fork needs its own


def is_right(text: str, right: str) -> bool:
    """Whether the last answer in `text` equals `right`. Any thread may call it."""
    in_main = threading.current_thread() is threading.main_thread()
    verdict = _judge(text, right) if in_main else _helpers.setdefault(os.getpid(), _Helper()).judge(text, right)
    if verdict is None:
        raise ValueError(f"the answer {right!r:.60} is not mathematics that math-verify can read")
    return verdict


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    for request in sys.stdin:
        print(json.dumps(_judge(*json.loads(request))), flush=True)
