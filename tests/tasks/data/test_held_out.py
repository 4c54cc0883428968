"""No training prompt is a held-out one, or the run says how many are. No engine is started."""

import json
import os
import random
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pandas as pd
import pytest
from scipy.stats import binomtest

from postrain import evaluation
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.orchestrator.collector import Collector
from postrain.orchestrator.job import Job
from postrain.report.page import write_report
from postrain.store.checkpoints import Progress, write_manifest
from postrain.store.run_folder import RunFolder
from postrain.tasks.data.identity import packed
from postrain.tasks.data.json_files import JsonLines
from postrain.tasks.episode import Episode
from postrain.tasks.sequences import NO_TURNS
from tests.support.stored import FORMAT_1, STORED_RUN, stored_config

ENVIRONMENT = """
class Guess:
    def reset(self, prompt, row):
        return prompt

    def step(self, text):
        return None, 0.0
"""


def rows(numbers, prompt=lambda number: f"Sum {number} + 1"):
    return [{"prompt": prompt(number), "n": number} for number in numbers]


def write(name, content):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in content))
    else:
        getattr(pd.DataFrame(content), f"to_{path.suffix[1:]}")(path, index=False)
    return name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("postrain.tasks.task.Reward", MagicMock())  # its process would be most of each test's time
    write("d.jsonl", rows(range(40)))
    Path("guess.py").write_text(ENVIRONMENT)


def configured(*overrides, run="run"):
    return stored_config(run, "data.train=d.jsonl", "eval.size=16", "rollout.max_prompt_tokens=64", *overrides)


def trained_numbers(job, count=120):
    return {int(prompt.columns["n"]) for prompt in job.task.prompts.draw(0, count).prompts}


def as_chat(number):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Sum {number} + 1"}]


HELD_OUT = {
    "another path": lambda: Path("d.jsonl").absolute(),
    "a copy": lambda: shutil.copy("d.jsonl", "copy.jsonl"),
    "csv": lambda: write("e.csv", rows(range(16))),
    "parquet": lambda: write("e.parquet", rows(range(16))),
    "other spaces and case": lambda: write("e.jsonl", rows(range(16), lambda number: f" SUM\u00a0 {number}+1\n")),
    "messages": lambda: write("e.jsonl", rows(range(16), as_chat)),
}


@pytest.mark.parametrize("form", HELD_OUT)
def test_held_out_prompts_are_kept_out_of_training_in_any_form(form, capsys):
    assert trained_numbers(Job(configured(f"data.eval={HELD_OUT[form]()}"))) == set(range(16, 40))
    assert "16 of the 16 held-out prompts are also in d.jsonl, and are left out" in capsys.readouterr().out


def test_rows_that_a_split_shares_are_kept_out_of_each_source_of_a_mixture(capsys):
    write("hub/train.parquet", rows(range(100, 120)))
    write("hub/test.parquet", rows([0, 1, 100, 500]))
    job = Job(configured("data.train=[d.jsonl,hub]", "data.eval=hub"))
    assert trained_numbers(job) == {*range(2, 40), *range(101, 120)}
    assert "1 of the 4 held-out prompts are also in hub (train)" in capsys.readouterr().out


def test_a_generator_leaves_out_the_prompts_of_a_file():
    generator = "data.train=reasoning_gym:basic_arithmetic"
    first = Job(configured(generator)).task.prompts.draw(0, 4).prompts
    write("e.jsonl", [{"question": prompt.content[0]["content"]} for prompt in first])
    drawn = Job(configured(generator, "data.eval=e.jsonl")).task.prompts.draw(0, 4).prompts
    assert not [prompt for prompt in drawn if prompt.content in [each.content for each in first]]


def test_numbers_that_differ_only_in_their_spaces_are_other_prompts():
    write("d.jsonl", rows(range(4), ["12 3", "a", "b", "c"].__getitem__))
    assert trained_numbers(Job(configured(f"data.eval={write('e.jsonl', [{'prompt': '1 23'}])}"))) == {0, 1, 2, 3}


def test_a_large_source_is_kept_clean_without_being_read_again_whole(monkeypatch):
    write("d.jsonl", rows(range(6000)))
    read = set()
    real = JsonLines.__getitem__
    monkeypatch.setattr(JsonLines, "__getitem__", lambda self, index: read.add(index) or real(self, index))
    job = Job(configured(f"data.eval={write('e.csv', rows(range(0, 6000, 20)))}", "eval.size=300"))
    assert len(read) < 1500
    assert not [number for number in trained_numbers(job, 500) if number % 20 == 0]


def test_a_prompt_space_that_overlaps_wholly_trains_and_is_reported(capsys):
    write("d.jsonl", rows([*range(4)] * 10))
    assert trained_numbers(Job(configured(f"data.eval={write('e.jsonl', rows(range(5)))}"))) == set(range(4))
    assert "Warning: 4 of the 5 held-out prompts are also in d.jsonl" in capsys.readouterr().out


def in_system_message(number):
    return [{"role": "system", "content": f"Count to {number}."}, {"role": "user", "content": "Go"}]


@pytest.mark.parametrize(
    ("prompt", "overrides"), [(lambda _: "Guess", ["env.cls=guess.py:Guess"]), (in_system_message, [])]
)
def test_rows_with_one_text_are_told_apart_by_what_else_sets_their_task(prompt, overrides, capsys):
    write("d.jsonl", rows(range(40), prompt))
    job = Job(
        configured(f"data.eval={write('e.csv' if overrides else 'e.jsonl', rows([0, 1, 50], prompt))}", *overrides)
    )
    assert trained_numbers(job) == set(range(2, 40))
    said = capsys.readouterr().out
    assert "2 of the 3 held-out prompts are also in d.jsonl, and are left out" in said
    assert "3 of the 3 held-out prompts have the text of rows of d.jsonl that are still trained on" in said


WITH_ENVIRONMENT = "env.cls=guess.py:Guess"


@pytest.mark.parametrize("column", ["id", "seed"])
def test_a_file_for_both_uses_keeps_out_every_row_with_a_held_out_text(column, capsys):
    copies = [row | {column: index} for index, row in enumerate(rows([*range(100)] * 4))]
    random.Random(1).shuffle(copies)
    job = Job(configured(f"data.eval={write('d.jsonl', copies)}", "eval.size=32", WITH_ENVIRONMENT))
    assert trained_numbers(job, 400) == set(range(100)) - {row["n"] for row in copies[:32]}
    assert "still trained on" not in capsys.readouterr().out


def test_a_file_for_both_uses_with_one_text_is_split_by_its_columns(capsys):
    write("d.jsonl", rows(range(40), lambda _: "Guess"))
    assert trained_numbers(Job(configured("data.eval=d.jsonl", WITH_ENVIRONMENT))) == set(range(16, 40))
    assert "16 of the 16 held-out prompts have the text of rows" in capsys.readouterr().out


def test_what_one_file_of_a_mixture_holds_out_is_skipped_in_another_that_has_little_else():
    write("b.jsonl", rows([*range(16), 99]))
    job = Job(configured("data.train=[d.jsonl,b.jsonl]", "data.eval=d.jsonl"))
    assert trained_numbers(job) == {*range(16, 40), 99}


def test_a_split_that_leaves_few_rows_says_so(capsys):
    write("d.jsonl", rows([*range(4)] * 9 + [*range(4, 8)]))
    assert trained_numbers(Job(configured("data.eval=d.jsonl"))) == set(range(4, 8))
    assert "That leaves 10% of its rows" in capsys.readouterr().out


def under(system, numbers):
    return rows(numbers, lambda number: [{"role": "system", "content": system}, as_chat(number)[1]])


@pytest.mark.parametrize("twice", [[], [0]])
def test_a_question_with_several_system_messages_decides_for_no_other(twice, capsys):
    write("d.jsonl", under("Be brief.", range(40)) + under("Be kind.", twice))
    job = Job(configured(f"data.eval={write('e.jsonl', under('Think.', range(8)) + under('Other.', [0]))}"))
    assert trained_numbers(job) == {*twice, *range(8, 40)}
    assert ("2 of the 9 held-out prompts have the text of rows" in capsys.readouterr().out) == bool(twice)


@pytest.mark.parametrize(
    "numbered",
    [
        lambda index: {"id": index},
        lambda index: {"Index": index, "uuid": f"u{index}", "__index_level_0__": index},
        lambda index: {"extra_info": {"index": index, "level": 1}},
        lambda index: {"extra_info": json.dumps({"index": index})},
    ],
)
def test_a_column_that_numbers_the_rows_makes_no_other_task(numbered):
    copies = [row | numbered(index) for index, row in enumerate(rows([0, 1, 2] * 5))]
    job = Job(configured(f"data.eval={write('e.jsonl', copies)}", WITH_ENVIRONMENT))
    assert len(set(job.task.prompts.held_out_keys.keys)) == 3
    assert trained_numbers(job) == set(range(3, 40))


def train(config, count):
    """Leaves the checkpoint of a run that has drawn `count` more prompts, and returns their numbers."""
    job = Job(config)
    job.folder.begin(job.config, job.start.progress.step)
    drawn = job.task.prompts.draw(job.start.progress.prompts_used, count)
    job.task.prompts.draw(drawn.position, 5)  # sampled ahead, and never trained on
    progress = Progress(0, job.start.progress.step + 1, prompts_used=drawn.position)
    write_manifest(job.folder.checkpoint(progress.step), job.manifest(job.start, progress, ""), [])
    return {prompt.columns["n"] for prompt in drawn.prompts}


def test_a_resume_counts_the_newly_held_out_prompts_that_any_earlier_start_trained_on(capsys):
    seen = train(configured("data.eval=d.jsonl", "eval.size=2"), 9)
    seen |= train(configured("data.eval=d.jsonl", "eval.size=2"), 6)
    assert "trained on" not in capsys.readouterr().out
    for _ in range(2):  # the second finds no changed setting
        train(configured("data.eval=d.jsonl"), 1)
        assert f"trained on {len(seen & set(range(16)))} of the 16 held-out prompts" in capsys.readouterr().out
    assert f"{len(seen & set(range(16)))} of 16 prompts were trained on" in write_report(Path("run")).read_text()


def test_a_resume_names_the_questions_that_were_trained_on_with_other_system_messages(capsys):
    train(configured(), 40)
    Job(configured(f"data.eval={write('e.jsonl', under('Think.', range(8)) + under('Other.', [0]))}"))
    said = capsys.readouterr().out
    assert "trained on 7 of the 9 held-out prompts" in said
    assert "trained on the text of 2 of the 9 held-out prompts" in said


def test_a_warm_start_inherits_what_was_trained_on_even_without_that_data(capsys):
    seen = train(configured(), 10)
    write("d.jsonl", rows(range(100, 140)))
    train(configured("lora.init_from=run/checkpoints/step_000001", run="second"), 3)
    other = f"data.eval={write('e.csv', rows(range(30)))}", "eval.size=30"
    Job(configured("lora.init_from=second/checkpoints/step_000001", *other, run="third"))
    assert f"trained on {len(seen & set(range(30)))} of the 30" in capsys.readouterr().out


def test_a_checkpoint_is_saved_without_reading_the_data():
    job = Job(configured())
    position = job.task.prompts.draw(0, 30).position
    before = job.manifest(job.start, progress := Progress(0, 1, prompts_used=position), "")
    Path("d.jsonl").write_text("")
    assert job.manifest(job.start, progress, "") == before


@pytest.mark.parametrize("start", [None, "old/checkpoints/step_000002", "old/adapter"])
def test_the_prompts_of_a_stored_run_are_found_by_drawing_them_again(start, capsys):
    old = RunFolder(shutil.copytree(STORED_RUN, "old"))
    seen = {sample["prompt"] for step in (1, 2) for sample in old.read_samples(step)}
    first = [json.loads(line)["prompt"] for line in (FORMAT_1 / "prompts.jsonl").read_text().splitlines()[:6]]
    settings = f"data.eval={FORMAT_1}/prompts.jsonl", "eval.size=6"
    Job(stored_config("new", f"lora.init_from={start}", *settings) if start else stored_config("old", *settings))
    assert f"trained on {len(seen & set(first))} of the 6" in capsys.readouterr().out


def test_a_checkpoint_that_lists_no_prompts_is_not_blamed_for_those_it_held_out(capsys):
    seen = train(config := configured("data.eval=d.jsonl", "eval.size=8"), 30)
    job = Job(config)
    write_manifest(job.start.resume.folder, replace(job.start.resume.manifest, trained_prompts=None), [])
    Job(configured(f"data.eval={shutil.copy('d.jsonl', 'copy.jsonl')}"))
    assert f"trained on {len(seen & set(range(16)))} of the 16" in capsys.readouterr().out
    write("d.jsonl", rows(range(41)))
    Job(config)
    assert "does not list the prompts" in capsys.readouterr().out


def test_a_checkpoint_that_lists_no_prompts_needs_no_held_out_file_of_its_time(capsys):
    seen = train(config := configured(f"data.eval={write('gone.jsonl', rows([99]))}"), 30)
    job = Job(config)
    write_manifest(job.start.resume.folder, replace(job.start.resume.manifest, trained_prompts=None), [])
    Path("gone.jsonl").unlink()
    Job(configured("data.eval=d.jsonl"))
    assert f"trained on {len(seen & set(range(16)))} of the 16" in capsys.readouterr().out


def test_the_digests_that_checkpoints_hold_stay_the_same():
    prompts = Job(configured()).task.prompts
    prompts.draw(0, 1)
    assert packed(prompts.digests_drawn(0, 1)) == "CHhBUc+0xjsge9MzRv1xAA=="


@pytest.fixture
def evaluate(monkeypatch):
    """With engines that do nothing, and a reward of 1 for even numbers."""

    def sample_groups(_, prompts, samples, *__):
        rewards = [float(int(each.columns["n"]) % 2 == 0) for each in prompts]
        return [[Episode(each, NO_TURNS, [], reward)] * samples for each, reward in zip(prompts, rewards, strict=True)]

    def load(job, needs_trainer):
        job.folder.logs.mkdir(parents=True, exist_ok=True)
        return SimpleNamespace(engines=Mock(), fingerprint="")

    monkeypatch.setattr(Collector, "sample_groups", sample_groups)
    return lambda config: evaluation.evaluate(SimpleNamespace(load=load), config, 2, 1.0)


def test_copies_of_a_prompt_are_one_prompt_in_every_interval(evaluate):
    copies = [row | {"index": index} for index, row in enumerate(rows([*range(30)] * 32))]
    result = evaluate(configured(f"data.eval={write('e.jsonl', copies)}", "eval.size=960"))
    want = binomtest(15, 30).proportion_ci(method="wilson")
    for estimate in result["estimates"].values():
        assert (estimate["low"], estimate["high"]) == pytest.approx(want)
        assert estimate["high"] - estimate["low"] == pytest.approx(0.337, abs=1e-3)
    assert (result["prompts"], result["distinct_prompts"], result["trained_on"]) == (960, 30, 0)
    assert "960 prompts (30 distinct)" in evaluation.as_text(result)


def test_rows_that_an_environment_tells_apart_are_no_copies(evaluate):
    games = write("e.jsonl", rows([*range(6)] * 2, lambda _: "Guess"))
    assert evaluate(configured(f"data.eval={games}", "env.cls=guess.py:Guess"))["distinct_prompts"] == 6


def test_an_evaluation_with_other_settings_also_scores_the_prompts_that_were_not_trained_on(evaluate):
    unseen = set(range(16)) - train(configured("data.eval=d.jsonl", "eval.size=2"), 20)
    other = f"data.eval={write('e.csv', rows(range(40)))}", "eval.size=16"
    result = evaluate(config := evaluation.config_of_run(Path("run"), other))
    assert result["trained_on"] == 16 - len(unseen)
    assert result["estimates"]["reward"]["value"] == 0.5
    even = sum(number % 2 == 0 for number in unseen)
    assert result["held_out_estimates"]["reward"]["value"] == pytest.approx(even / len(unseen))
    assert f"trained on {16 - len(unseen)} of these prompts" in evaluation.as_text(result)
    assert evaluate(changed(config, {"lora.init_from": None}))["trained_on"] == 0


def test_an_evaluation_writes_nothing_into_a_folder_that_it_may_not_write(evaluate, tmp_path, monkeypatch, capsys):
    train(configured("data.eval=d.jsonl"), 1)
    before = set(Path("run").rglob("*"))
    real = os.access
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patched:  # permissions do not hold for root
        patched.setattr(
            os, "access", lambda path, mode: real(path, mode) and not (mode & os.W_OK and "/run" in str(path))
        )
        logs = evaluate(evaluation.config_of_run(Path("run"), []))["logs"]
    assert set(Path("run").rglob("*")) == before
    assert Path(logs).is_dir()
    assert logs in capsys.readouterr().out
    assert evaluate(evaluation.config_of_run(Path("run"), []))["logs"] == str(tmp_path / "run/evaluate/logs")


def test_an_evaluation_checks_a_config_from_python(evaluate):
    with pytest.raises(PostrainError, match=r"rollout\.top_p=2"):
        evaluate(changed(configured("data.eval=d.jsonl"), {"rollout.top_p": 2}))
