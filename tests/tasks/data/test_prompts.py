"""Prompts, as users store them."""

import csv
import io
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from postrain.errors import PostrainError
from postrain.tasks.data.mixture import Mixture
from tests.support.tasks import CLEAN, ROWS, ids

QUESTIONS = [
    ("Wie viel ist 3, plus 4; 一?", "007"),
    ('Two "lines"\nhere', "2024-01-01"),
    ("NA", "NA"),
    ("1e3 = ", "1.50"),
]


def as_csv(header=("question", "answer"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *QUESTIONS])
    return text.getvalue()


def read(task):
    return [(prompt.ids, prompt.answer) for prompt in task.prompts.draw(0, len(QUESTIONS)).prompts]


def test_every_format_and_schema_gives_the_same_tokens_and_answers(task, tmp_path):
    plain = [{"question": question, "answer": answer} for question, answer in QUESTIONS]
    chats = [([{"role": "user", "content": question}], answer) for question, answer in QUESTIONS]
    want = read(made := task("".join(json.dumps(row) + "\n" for row in plain)))
    assert sorted(want) == sorted((made.tokenizer.encode(chat), answer) for chat, answer in chats)
    verl = [{"prompt": chat, "reward_model": {"ground_truth": answer}, "answer": "long"} for chat, answer in chats]
    pq.write_table(pa.Table.from_pylist(verl), tmp_path / "verl [1].parquet")
    assert read(task(None, name="verl [1].parquet")) == want
    assert (
        read(task(json.dumps([{"messages": chat, "label": answer} for chat, answer in chats], indent=1), name="a.json"))
        == want
    )
    saved = "\ufeff" + as_csv((" Question", "ANSWER"), delimiter=";").replace('"\n', '"\r\n') + ";\r\n\r\n"
    for text in (as_csv(), as_csv(delimiter="\t"), saved):
        assert read(task(text, name="a.csv")) == want
    names = {"data__prompt_column": "frage", "reward__answer_column": "lösung", "data__chat": True}
    assert read(task(as_csv(("Frage", "Lösung")), name="a.csv", **names)) == want


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "My sums\n" + as_csv(), "line 1 must be the header"),
        ("a.csv", as_csv() + "1,000 + 1,1001\n", "line 7 has 3 cells"),
        ("a.csv", as_csv() + '"open,1\n', "line 7 is not valid CSV"),
        ("a.csv", as_csv() + "what,\n", "line 7 has no answer"),
        ("a.csv", as_csv() + "\"[{'role': 'user'}]\",1\n", "line 7: a list of messages is not valid JSON"),
        ("a.json", '[{"prompt": "a", "answer": 1}, 2]', "row 2 must be an object"),
        ("a.parquet", "text", "did not load as Parquet"),
        ("a.xlsx", "text", "must end in one of"),
        ("a.jsonl", '{"prompt": "a", "answer": ' + "[" * 40 + "]" * 40 + "}", "line 1 is nested more than 32"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "4"}], "label": 4}', "ends with the assistant"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_file_that_cannot_be_read_as_meant_is_named(task, name, text, message):
    with pytest.raises(PostrainError, match=message):
        task(text, name=name)


def test_a_mixture_keeps_its_weights_and_goes_through_each_source_before_repeating_it():
    drawn = list(map(Mixture([3, 50, 7], [0.5, 0.2, 0.3], seed=1).at, range(250)))
    assert Counter(source for source, _ in drawn[:10]) == {0: 5, 1: 2, 2: 3}
    assert sorted(row for source, row in drawn if source == 1) == list(range(50))
    assert len(set(map(Mixture([3, 50, 7], None, seed=1).at, range(60)))) == 60


def test_files_with_other_columns_mix(task, tmp_path):
    (tmp_path / "b.csv").write_text(as_csv())
    made = task(data__train=[str(tmp_path / "rows.jsonl"), str(tmp_path / "b.csv")], data__weights=[1, 3])
    assert Counter(prompt.source[-3:] for prompt in made.prompts.draw(0, 8).prompts) == {"onl": 2, "csv": 6}


def test_an_argument_that_the_chat_template_ignores_is_refused(task):
    with pytest.raises(PostrainError, match="enable_thinking, which the model's chat template does not use"):
        task(data__template_args={"enable_thinking": False})


@pytest.mark.parametrize("text", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\n" + CLEAN + " \n\n", CLEAN.strip()])
def test_a_file_as_editors_save_it_gives_the_same_prompts(task, text):
    assert ids(task()) == ids(task(text))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "answer": 1', "line 6 is not valid JSON"),
        ('["a"]', "line 6 must be an object"),
        ('{"answer": 1}', "line 6 has no prompt"),
        ('{"prompt": 7, "answer": 1}', "line 6: prompt must be text"),
        ('{"prompt": [{"role": "human", "content": "a"}], "answer": 1}', "line 6: message 1 has the role 'human'"),
        ('{"prompt": "a"}', "line 6 has no answer"),
    ],
)
def test_a_bad_row_is_named(task, line, message):
    with pytest.raises(PostrainError, match=message):
        task(CLEAN + line)


def test_another_encoding_is_named(task):
    with pytest.raises(PostrainError, match="not UTF-8"):
        task(encoding="utf-16")


def test_each_epoch_has_every_prompt_in_an_order_that_resumes(task):
    first = task()
    assert sorted(ids(first, 5)) == sorted(ids(first)) == sorted(first.tokenizer.encode(r["prompt"]) for r in ROWS)
    assert ids(first, 5) != ids(first)
    assert ids(first, 0, 10)[3:] == ids(task(), 3, 7)


def test_long_prompts_are_counted_or_refused_and_never_cut(task):
    text = CLEAN + json.dumps({"prompt": "x" * 81, "answer": 0})
    assert task(text).check(0, 100)[1] >= 1
    assert max(map(len, ids(task(text), 0, 20))) < 30
    with pytest.raises(PostrainError, match="line 6 has 81 tokens"):
        task(text, data__too_long="refuse")


def test_generated_prompts_leave_out_the_held_out_ones(task):
    settings = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}  # only 200 questions
    made = task(data__train="reasoning_gym:chain_sum", data__generator=settings)
    assert len(made.prompts.held_out) == 64
    assert not any(prompt.ids in ids(made, 0, 50) for prompt in made.prompts.held_out)


def test_one_file_for_training_and_evaluation_keeps_the_held_out_rows_out_of_training(task, tmp_path):
    made = task(data__eval=str(tmp_path / "rows.jsonl"), eval__size=2)
    assert made.prompts.held_out_is_clean
    assert not any(prompt.ids in ids(made, 0, 20) for prompt in made.prompts.held_out)
    assert not task(data__eval=str(tmp_path / "rows.jsonl")).prompts.held_out_is_clean
