"""The built-in rewards judge as a careful reader would."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import pytest

from postrain.rewards import exact_match, math, regex
from postrain.tasks.builtin_rewards import reasoning_gym
from tests.support.tasks import answer, episodes_of, judged


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"\boxed{5}. No, that is wrong. It is \boxed{7}.", 7, 5),
        (r"$\boxed{5}$. No: $\boxed{7}$", 7, "5, 7"),
        (r"The final answer is $5$. I hope so. But no, it is \boxed{7}", 7, 5),
        (r"\boxed{5}. That was a slip. The answer is 7.", 7, 5),
        ("The final answer is 5. That was a slip.\nAnswer: 7", 7, 5),
        (r"Each has \boxed{5}, and so together they have \boxed{7}", 7, 5),
        (r"\boxed{7}. This answer is 2 more than I guessed.", 7, 2),
        (r"\boxed{7}, in \boxed{} as you asked", 7, 0),
        (r"$\boxed{5}$ or $\boxed{7}$", "5, 7", 7),
        (r"One root is \boxed{5}, and the other is \boxed{7}", r"\{7, 5\}", 5),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 2),
        ("\\boxed{5}\n#### 7", 7, 5),
        (r"\boxed{5 is a slip. \boxed{7}", 7, 5),
    ],
)
def test_the_last_answer_counts(text, right, wrong):
    assert math([text] * 2, [right, wrong]) == [1, 0]


@pytest.mark.parametrize(
    ("said", "right", "wrong"),
    [
        ("0.00005", 0.00005, 0.00006),
        ("0.00005", "5e-05", "5"),
        ("5e-5", 0.00005, 5),
        (r"5 \times 10^{-5}", 0.00005, 0.000051),
        (r"\frac{1}{20000}", 0.00005, 0.0000501),
        ("0.0000001", 1e-7, 2e-7),
        ("0", 0.0, 1e-9),
        ("0.0", 0, r"\frac{1}{3000000000}"),
        ("0.1234561", "0.12345610", "0.1234562"),
        ("2.0000001", 2.0000001, 2),
        ("2^{-100}", "4^{-50}", "2^{-101}"),
        (r"x = 2 \cdot 10^{-30}", 2e-30, r"3 \cdot 10^{-30}"),
        ("10^{23}", 1e23, int(1e23)),
        ("12345678901234567891.0", 12345678901234567891, 12345678901234567892),
        ("1{,}234{,}567", 1234567, 1234),
        (r"4\,200", "#### 4,200", 200),
        ("\u22123", -3, 3),
        ("0.333333", r"\frac{1}{3}", "0.3333333"),
        ("3.141593", r"\pi", "3.14"),
        ("(0.0000001, 2)", "(0.00000010, 2)", "(0.0000002, 2)"),
        ("2e - 1", "$2e-1$", "$2e+1$"),
        (r"\frac{1}{\sqrt{2}}", r"$\frac{\sqrt{2}}{2}$", "0.7"),
        (r"12.5\%", 0.125, 0.126),
        (r"50\%", 50, 5),
        (r"\infty", r"$\infty$", r"$-\infty$"),
        (r"\text{Yes.}", "Yes", "No"),
        (r"\textbf{no}", "No", "Yes"),
        (r"\text{Yes, it converges.}", "Yes", "No"),
        (r"\mathrm{True}", True, False),
        (r"\text{No}", "False", "True"),
        (r"\text{Does not exist.}", r"$\text{does not exist}$", "No"),
        (r"\text{No solution}", "no solution", "No"),
        ("listen", "Listen", "silent"),
        ("yx", "$xy$", "$xz$"),
    ],
)
def test_a_value_is_the_same_in_every_spelling_and_no_other_is(said, right, wrong):
    assert math([f"So $\\boxed{{{said}}}$."] * 2, [right, wrong]) == [1, 0]


def test_answers_without_a_box_are_read_too():
    assert math(["The answer is 5e-05.", "It is 5 x 10^-5", "5"], [0.00005] * 3) == [1, 1, 0]
    assert math(["1." + "3" * 5000, r"\boxed{5"], [5] * 2) == [0, 0]
    texts = ["Yes.", "Yes, as 2 is even.", "No. Wait. The answer is **yes**.", "Yes or no", r"\boxed{\text{yes or no}}"]
    assert math(texts, ["Yes"] * 5) == [1, 1, 1, 0, 0]
    assert math(texts, ["No"] * 5) == [0] * 5


def test_numbers_of_any_size_are_equal_exactly_when_their_decimals_are():
    draw = random.Random(0)
    for _ in range(15):
        digits, exponent = draw.randrange(1, 10 ** draw.randint(1, 25)), draw.randint(-60, 40)
        value, neighbour = Decimal(f"{digits}e{exponent}"), Decimal(f"{digits + 1}e{exponent}")
        for said in (f"{value:f}", f"{value:,f}", f"{value:e}", f"{digits} \\times 10^{{{exponent}}}"):
            answers = [str(value), f"{value:f}", str(neighbour)]
            assert math([f"\\boxed{{{said}}}"] * 3, answers) == exact_match([said] * 3, answers) == [1, 1, 0], said


def test_exact_match_and_regex_take_another_spelling_of_a_number_and_nothing_else():
    same = [("4200", "#### 4,200"), ("4,200.00", 4200), ("0.00005", 0.00005), ("+.5", "1/2"), ("007", "007")]
    different = [("1,2", 12), ("7", "007"), ("2/4", "1/2"), ("8/2", 4), ("42 cats", 42), ("yes", "Yes"), ("", 0)]
    texts, answers = zip(*same, *different, strict=True)
    expected = [1] * len(same) + [0] * len(different)
    assert exact_match(texts, answers) == expected
    assert regex([f"<a>{text}</a>" for text in texts], answers, "<a>(.*)</a>") == expected


def test_only_what_follows_finished_reasoning_is_an_answer():
    forms = ["<think>{}", "<think>a</think><think>{}", "<think>{}</think>Pass", "<think>4</think>\n{}"]
    texts = [form.format("<answer>1,000</answer>") for form in forms]
    assert regex(texts, [1000] * 4, "<answer>(.*?)</answer>") == [0, 0, 0, 1]
    assert regex(texts, [1000] * 4, r"^<think>.*</think>\s*<answer>(.*?)</answer>") == [0, 0, 0, 1]
    assert reasoning_gym(texts, ["1000"] * 4, [{"source_dataset": "leg_counting"}] * 4, "{}") == [0, 0, 0, 1]
    assert math([form.format(r"\boxed{5}") for form in forms], [5] * 4) == [0, 0, 0, 1]
    assert exact_match([form.format(5) for form in forms], [5] * 4) == [0, 0, 0, 1]


@pytest.mark.parametrize("name", ["math", "exact_match"])
def test_a_built_in_and_its_wrapper_know_of_opened_reasoning_truncation_and_turns(task, tmp_path, name):
    wrapper = f"""
from postrain.rewards import {name}
def score(completions, **kwargs):
    assert kwargs["truncated"] == ["mine"] * len(completions)
    return {name}(completions, **kwargs)
def trimmed(completions, **kwargs):
    return {name}([text.rpartition("</think>")[2] for text in completions], **kwargs)
def singly(completions, answer, **kwargs):
    return [{name}([text], [right], **kwargs)[0] for text, right in zip(completions, answer)]
"""
    names = [name, *(f"{tmp_path}/mine.py:{each}" for each in ("score", "trimmed", "singly"))]
    made = task('{"prompt": "a", "answer": 5, "truncated": "mine"}', reward=wrapper, reward__fn=names)
    plain, opened, closed, cut = episodes_of(made, ["5", " 5", "4</think>5", answer(made, "5 ")])
    turns = [{"role": "assistant", "content": "<think>"}, {"role": "tool", "content": "6"}, *plain.messages]
    episodes = [plain, *(replace(each, starts_in_reasoning=True) for each in (opened, closed)), cut]
    scored = made.reward([*episodes, replace(plain, messages=turns)], 8)
    assert [each.parts[name] for each in scored] == [1, 0, 1, name != "math", 1]
    assert [len(set(each.parts.values())) for each in scored] == [1] * 5
    assert [each.failure for each in scored] == [None] * 5


def test_math_gives_nothing_inside_reasoning_that_the_template_opened(task):
    made = task('{"prompt": "Which? <think>", "answer": 5}', reward__fn="math")
    texts = [r"Perhaps \boxed{5}, but", r"Perhaps.</think>\boxed{5}"]
    assert [each.reward for each in judged(made, texts)] == [0, 1]


def test_the_built_ins_take_any_columns_in_any_thread():
    arguments = {"completions": [[{"role": "assistant", "content": text}] for text in "56"], "answer": [5, 5]}
    arguments |= {"prompts": ["a", "a"], "level": [1, 1], "trainer_state": None}
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(each, **arguments) for each in (math, math, exact_match)]
        calls.append(threads.submit(regex, pattern=r"(\d)", **arguments))
    assert [call.result() for call in calls] == [[1, 0]] * 4
