"""The built-in rewards judge as a careful reader would."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest

from postrain.rewards import exact_match, math, regex
from postrain.tasks.builtin_rewards.functions import reasoning_gym
from tests.support.tasks import answer, episodes_of, judged, score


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
        (r"\boxed{2\sqrt2}. So numerically the answer is 2.83.", r"2\sqrt{2}", 2.83),
        (r"\boxed{\frac{1}{3}}. As a decimal the answer is 0.33.", "1/3", 0.33),
        (r"\boxed{\frac{1}{3}}. The answer is 0.75.", 0.75, "1/3"),
        (r"\boxed{B}. The answer is 42.", "B", 42),
        (r"\boxed{42}. The answer is B.", 42, "B"),
        (r"\boxed{B}. The answer is C.", "C", "B"),
        (r"\boxed{12}. Does it check out? The answer is yes.", 12, "Yes"),
        (r"\boxed{12}. Is there a mistake? The answer is no.", 12, "No"),
        (r"\boxed{\text{Yes}}. The answer is no.", "No", "Yes"),
        (r"\boxed{12}. Wait, if the answer is 20, it fails.", 12, 20),
        (r"\boxed{12}. Wait, I will check. The answer is right.", 12, 20),
        (r"\boxed{5}. Wait, I will check. The answer is 2 + 3 = 5.", 5, 2),
        (r"\boxed{5}. Wait, that is wrong. The answer is 7 apples.", 7, 5),
        (r"\boxed{5}. Wait, that is wrong. The answer is \frac{1}{2}.", 0.5, 5),
        (r"\boxed{5}. Wait. The answer is 7, not 5.", 7, 5),
        (r"\boxed{5}. The answer is actually 1,000 in all.", 1000, 5),
        (r"\boxed{5}. Wait, I will check. The answer is (as shown) right.", 5, 7),
        (r"\boxed{5}. Wait, I will check. The answer is 5 (five).", 5, 7),
        (r"\boxed{5}. Wait, I will check. Answer: Correct.", 5, 7),
        ("\\boxed{5}. Wait. The answer is:\n\\[\n7\n\\]", 7, 5),
        (r"\boxed{5\text{ cm}}. The answer is 7.", 7, 5),
        (r"\boxed{\sqrt2}. No, the answer is 7.", 7, r"\sqrt2"),
        ("\\boxed{12}\n\n#### 3. Verification", 12, 3),
        ("The answer is 12.\n\n#### Step 4\n", 12, 4),
        (r"So the winner is $\text{Evelyn}$.", r"\text{Evelyn}", r"\text{Carla}"),
        (r"\boxed{12.5}\%", "12.5", 125),
        (r"\boxed{12.5}\%", 0.125, r"0.125\%"),
        (r"$\boxed{62.5}$%", 62.5, 6.25),
        (r"\boxed{\frac{100}{3}}\%", r"\frac{100}{3}", 33),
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
        ("12.5", r"12.5\%", r"1.25\%"),
        (r"0.125\%", r"0.125\%", r"12.5\%"),
        ("mn - m - n", "mn-m-n", "mn-m"),
        ("pq - p", "pq-p", "pq-q"),
        ("-bc+ad", "ad-bc", "bc-ad"),
        (r"\text{One-to-one}", "one-to-one", "well-defined"),
        (r"\mbox{Monday}", "Monday", "Sunday"),
        (r"\infty", "infinity", "finite"),
        ("0.3", 0.1 + 0.2, 0.3000001),
        ("0.30000000000000004", 0.1 + 0.2, 0.3),
        ("18", 17.999999999999996, "17.999999999999996"),
        ("1234567890123460", 1234567890123460.0, 1234567890123456.0),
        (f"(0.{'1' * 32}2, 2)", f"(0.{'1' * 32}20, 2)", f"(0.{'1' * 32}3, 2)"),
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
        digits = draw.randrange(1, 10 ** draw.randint(1, 25))
        exponent = draw.randint(-60, 40)
        value = Decimal(f"{digits}e{exponent}")
        neighbour = Decimal(f"{digits + 1}e{exponent}")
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
    scored = score(made, [*episodes, replace(plain, messages=turns)], 8)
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


@pytest.mark.parametrize("name", ["math", "exact_match"])
def test_a_number_in_a_file_keeps_all_its_digits(task, name):
    long = "0." + "1234567891" * 4
    made = task(f'{{"prompt": "a", "answer": {long}}}', reward__fn=name, reward__workers=1)
    assert [each.reward for each in judged(made, [long, long[:-1], f"{Decimal(long):.15f}"])] == [1, 0, 0]


@pytest.mark.parametrize("right", [None, float("nan"), ["7"], {"value": 7}])
@pytest.mark.parametrize("text", ["7", "<think>"])
def test_what_is_not_one_answer_is_an_error(right, text):
    for function in (math, exact_match, partial(regex, pattern="(.+)")):
        with pytest.raises(ValueError, match="one answer"):
            function([text], [right])


@pytest.mark.parametrize("statement", ["from postrain import rewards", "import postrain.rewards as rewards"])
def test_a_wrapper_gets_the_runs_answer_and_pattern_unless_it_has_its_own(task, tmp_path, statement):
    wrapper = f"""
{statement}
def math(completions, **kwargs):
    return rewards.math(completions, **kwargs)
def regex(completions, **kwargs):
    return rewards.regex(completions, **kwargs)
def own_answer(completions, answer, **kwargs):
    return rewards.math(completions, answer=[3, 3], **kwargs)
def own_pattern(completions, pattern, **kwargs):
    return rewards.regex(completions, pattern="3", **kwargs)
"""
    (tmp_path / "plain.py").write_text("def column(answer, **kwargs): return answer")
    names = [f"{tmp_path}/mine.py:{name}" for name in ("math", "regex", "own_answer", "own_pattern")]
    row = '{"prompt": "a", "answer": 3, "pattern": "b", "reward_model": {"ground_truth": "7"}}'
    names.append(f"{tmp_path}/plain.py:column")
    made = task(row, reward=wrapper, reward__fn=names, reward__pattern=r"(\d)", reward__workers=1)
    assert [list(each.parts.values()) for each in judged(made, "73")] == [[1, 1, 0, 0, 3], [0, 0, 1, 1, 3]]
