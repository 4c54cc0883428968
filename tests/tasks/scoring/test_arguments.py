"""A reward gets what TRL or verl would pass, or is refused before the engines load."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.orchestrator.collector import Collector
from postrain.orchestrator.sample_records import sample_records
from postrain.tasks.summary import summarize
from tests.support.models import make_config
from tests.support.tasks import answer, judged


def collector(task, texts, **overrides):
    """One whose sampler says each of `texts` in turn. Changing that list changes what it says."""

    def generate(new, *_):
        return {number: answer(task, text, [256]) for number, text in zip(new, cycle(texts))}

    config = make_config(rollout__prompts_per_step=1, rollout__group_size=2, **overrides)
    return Collector(config, task, [SimpleNamespace(generate=generate, clear=lambda _: None)])


def test_trainer_state_has_the_finished_steps_and_needs_no_torch(task):
    source = """
import sys
def score(completions, trainer_state, **kwargs):
    assert "torch" not in sys.modules
    return [trainer_state.global_step + trainer_state.max_steps / 100] * len(completions)
"""
    collecting = collector(task(reward=source, run__steps=50), ["a"], run__steps=50)
    assert [collecting.collect(step, 0, 0).metrics["reward/mean"] for step in (1, 8)] == [0.5, 7.5]


def test_an_evaluation_does_not_reset_the_count_of_failing_batches(task, tmp_path):
    (tmp_path / "eval.jsonl").write_text('{"prompt": "held out"}')
    source = "def score(completions): return list(map(float, completions))"
    collecting = collector(task(reward=source, data__eval=str(tmp_path / "eval.jsonl")), ["1", "nan"])
    for step in (1, 2):
        collecting.collect(step, 0, 0)
        assert collecting.evaluate(step).metrics["eval/failed"] == 0
    with pytest.raises(PostrainError, match=r"(?s)3 batches in a row.*raise reward.max_failures"):
        collecting.collect(3, 0, 0)


def test_what_a_function_logs_is_kept_and_kwargs_stay_columns_for_one_that_asks_for_no_more(task, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/plain.py").write_text(
        "def count(**kwargs):\n    return [len({k: v[i] for k, v in kwargs.items()}) for i in range(2)]"
    )
    source = """
def score(completions, log_metric, **kwargs):
    log_metric("calls", 3)
    kwargs["log_extra"]("upper", [text.upper() for text in completions])
    return [kwargs["trainer_state"].global_step] * 2
"""
    names = [f"{tmp_path}/mine.py:score", f"{tmp_path}/other/plain.py:count"]
    scored = judged(task(reward=source, reward__fn=names), "ab")
    assert [each.reward for each in scored] == [4, 4]  # prompts, completions, completion_ids and answer
    assert summarize([scored])["rewards/score/calls"] == 3
    lines = sample_records([scored], [[SimpleNamespace(advantage=0.0, continues=False)] * 2])
    assert [line["info"] for line in lines] == [{"score/upper": "A"}, {"score/upper": "B"}]


def test_verls_batch_form_and_its_additions_to_extra_info(task):
    source = """
def score(data_sources, solution_strs, ground_truths, extra_infos):
    assert extra_infos == [{"k": 1, "num_turns": 2, "rollout_reward_scores": {}}] * 2 and data_sources == ["s"] * 2
    return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths)]
"""
    row = '{"prompt": "a", "data_source": "s", "reward_model": {"ground_truth": "b"}, "extra_info": {"k": 1}}'
    assert [each.reward for each in judged(task(row, reward=source), "ab")] == [0, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completions, trainer_state): return trainer_state.log_history", "trainer_state.log_history"),
        ("def score(completions, **kwargs): return kwargs.get('environments')", "environments"),
        ("def score(solution_str, reward_router_address): pass", "has no reward_router_address.*a default"),
        ("def score(completions, /): pass", "Remove the /"),
    ],
)
def test_an_argument_that_postrain_cannot_give_is_refused_by_name(task, source, message):
    with pytest.raises(PostrainError, match=message):
        task(reward=source, env__cls="examples/calculator.py:Calculator")


@pytest.mark.parametrize(
    ("row", "parameters"),
    [
        ('"answer": NaN', "completions, answer"),
        ('"reward_model": {"ground_truth": NaN}', "solution_str, ground_truth"),
    ],
)
def test_an_answer_of_nan_reaches_no_function_that_needs_an_answer(task, row, parameters):
    with pytest.raises(PostrainError, match="line 1 has NaN as the answer"):
        task(f'{{"prompt": "a", {row}}}\n', reward=f"def score({parameters}): ...", reward__workers=1)


def test_a_name_in_the_code_that_means_something_else_changes_nothing(task):
    source = """
from types import SimpleNamespace
PROJECT = "postrain"
state = SimpleNamespace(log_history=[])
def score(completions, **kwargs):
    state.log_history.append(PROJECT)
    return [len(kwargs)]
"""
    assert judged(task(reward=source), "a")[0].reward == 3  # prompts, completion_ids and answer


def test_a_pattern_is_for_regex_or_a_wrapper_of_it(task):
    assert load_config(["+experiment=smoke", "reward.fn=mine.py:score", "reward.pattern=a"]).reward.pattern == "a"
    with pytest.raises(PostrainError, match=r"reward\.pattern needs"):
        task(reward="def score(completions): ...", reward__pattern="a", reward__workers=1)
