"""The arguments with which TRL and verl call a reward function."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from postrain.errors import PostrainError
from postrain.tasks.builtin_rewards.answers import after_reasoning
from postrain.tasks.builtin_rewards.functions import BUILT_IN, ENDINGS, Ending, gym_scorer

if TYPE_CHECKING:  # a worker imports this module, and must start quickly
    from postrain.config import Config
    from postrain.tasks.data.rows import Prompt
    from postrain.tasks.episode import Episode

Arguments = dict[str, Any]
LOGGERS = ("log_metric", "log_extra")  # which the worker makes
_TRL_LISTS = ("prompts", "completions", "completion_ids")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_EXTRAS = ("num_turns", "rollout_reward_scores")
_UNKNOWN_STATE = {
    "best_global_step",
    "best_metric",
    "best_model_checkpoint",
    "log_history",
    "num_input_tokens_seen",
    "num_train_epochs",
    "total_flos",
}


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that have a meaning in postrain."""

    global_step: int  # the steps that are finished
    max_steps: int
    epoch: float
    train_batch_size: int
    eval_steps: int
    save_steps: int
    logging_steps: int = 1
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


def trainer_state(config: "Config", global_step: int, epoch: float = 0.0) -> TrainerState:
    """Returns the `trainer_state` that a reward function gets after `global_step` finished steps."""
    batch_size = config.rollout.prompts_per_step * config.rollout.group_size
    max_steps = max(config.run.steps, global_step, 1)  # an evaluation alone has no steps, and rewards divide by this
    return TrainerState(global_step, max_steps, epoch, batch_size, config.eval.every, config.checkpoint.every)


@dataclass(frozen=True)
class Signature:
    """How a reward function wants to be called. The worker that imports it finds that out."""

    form: str  # "trl", "verl", "verl_batch" for the lists of verl's batch manager, or "judge" for the built-in one
    required: list[str]
    accepted: set[str] | None  # None for any name
    extras: set[str]  # the arguments that are no columns, and that its code refers to
    unavailable: set[str]  # what it would get from TRL alone
    is_async: bool
    independent: bool | None  # whether it scores each sample alone; None if that is not known

    @property
    def takes_one_sample(self) -> bool:
        return self.form in ("verl", "judge")


JUDGE_SIGNATURE = Signature("judge", ["sample"], None, set(), set(), is_async=True, independent=True)


def signature_of(name: str, function: Callable[..., Any], words: set[str]) -> Signature:
    """Inspects a reward function. `words` are the imports, parameters and strings in the user's files.

    A function that takes **kwargs may treat them all as columns. So it gets others only where the code names them.
    """
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if unnamed := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
        raise PostrainError(f"reward.fn={name} is called with keywords. Remove the / after {unnamed[-1]}.")
    form = "verl" if "solution_str" in named else "verl_batch" if "solution_strs" in named else "trl"
    declared = getattr(function, "independent", None)
    if not isinstance(declared, bool | None):
        raise PostrainError(f"reward.fn={name} has independent = {declared!r:.40}. Make it True or False.")

    body = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    source = _source_of(body)
    own_words = set(named) | set(re.findall(r"\w+", source))
    extras = (words | own_words) & {"trainer_state", *LOGGERS, *_VERL_EXTRAS}
    if name in BUILT_IN or "postrain.rewards" in words or getattr(function, "__module__", "").startswith("postrain."):
        extras.add(ENDINGS)
    state_fields = re.findall(r"state\W*\.(\w+)", source) if "trainer_state" in own_words else []
    unavailable = {f"trainer_state.{each}" for each in _UNKNOWN_STATE.intersection(state_fields)}
    if "environments" in named or re.search(r"""(\[|\.get\()["']environments["']""", source):
        unavailable.add("environments")
    return Signature(
        form=form,
        required=[key for key, p in named.items() if p.default is p.empty],
        accepted=None if any(p.kind is p.VAR_KEYWORD for p in parameters) else set(named),
        extras=extras,
        unavailable=unavailable if form == "trl" else set(),
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body),
        independent=True if declared is None and (name in BUILT_IN or form == "verl") else declared,
    )


def _source_of(function: Callable[..., Any]) -> str:
    """Returns a function's code without its comments."""
    try:
        return re.sub(r"(?m)(^|\s)# .*", "", inspect.getsource(function))
    except (OSError, TypeError):  # it is compiled, or was made by exec
        return ""


class Binding:
    """Builds one reward function's keyword arguments from episodes, in TRL's form or verl's."""

    def __init__(self, name: str, signature: Signature, config: "Config") -> None:
        self.name = name
        self.signature = signature
        self._config = config.reward
        self._generator = json.dumps(config.data.generator)
        self._has_environment = bool(config.env.cls)
        self.timeout_s = config.reward.timeout_s  # of one call
        if signature.form == "judge":  # whose call has many requests, and pauses between them
            self.timeout_s = config.judge.patience_s + 3 * config.reward.timeout_s
        if unknown := signature.unavailable - {"environments"}:
            known = ", ".join(field.name for field in fields(TrainerState))
            raise PostrainError(f"reward.fn={name} reads {min(unknown)}, which postrain lacks. There are: {known}.")

    @property
    def may_match_pattern(self) -> bool:
        return self.name == "regex" or (self.name not in BUILT_IN and ENDINGS in self.signature.extras)

    def _row(self, prompt: "Prompt") -> Arguments:
        """Returns the arguments that come from the data."""
        if self.signature.form == "trl":
            wraps = ENDINGS in self.signature.extras and "answer" in prompt.columns  # it needs a built-in's answer
            return prompt.row(self.name in BUILT_IN or wraps or self._config.answer_column is not None)
        return {
            "data_source": prompt.columns.get("data_source") or prompt.source,
            "ground_truth": prompt.answer,
            "extra_info": prompt.columns.get("extra_info") or dict(prompt.columns),
        }

    def check(self, prompt: "Prompt") -> None:
        """Refuses a row that the function could not be called with."""
        if self.signature.form == "judge":
            return
        name = self.name
        row = self._row(prompt)
        if taken := prompt.columns.keys() & _TRL_LISTS:
            raise PostrainError(f"{prompt.where}: rename the column {min(taken)}; the reward has such an argument.")
        if self._has_environment and self.signature.unavailable and "environments" not in row:
            raise PostrainError(
                f"reward.fn={name} reads TRL's environments, which stay in another process. "
                f"Return that reward from the step method of env.cls."
            )
        offered = {
            "trl": [*row, *_TRL_LISTS, "trainer_state", *LOGGERS],
            "verl": _VERL_ARGUMENTS,
            "verl_batch": [f"{key}s" for key in _VERL_ARGUMENTS],
        }[self.signature.form]
        if missing := [key for key in self.signature.required if key not in offered and name not in BUILT_IN]:
            raise PostrainError(
                f"{prompt.where} has no {missing[0]}, which reward.fn={name} needs. It can have {', '.join(offered)}. "
                f"Use one of those, or give {missing[0]} a default."
            )
        if self._needs_answer():
            self._check_answer(prompt)
        if prompt.answer_is_nan and {"answer", "ground_truth", "ground_truths"} & set(self.signature.required):
            raise PostrainError(
                f"{prompt.where} has NaN as the answer that reward.fn={name} needs. Mend the row, or write null there."
            )
        if name == "reasoning_gym":
            if not isinstance(about := row.get("metadata"), dict) or "source_dataset" not in about:
                raise PostrainError(f"{prompt.where} is not from reasoning-gym, as reward.fn={name} needs.")
            gym_scorer(about["source_dataset"], self._generator)

    def _needs_answer(self) -> bool:
        if self.name == "regex":
            return re.compile(self._config.pattern or "").groups > 0
        if self.name in BUILT_IN:
            return self.name in ("exact_match", "math")
        if self.signature.form == "trl":
            return "answer" in self.signature.required and self._config.answer_column is not None
        return bool({"ground_truth", "ground_truths"} & set(self.signature.required))

    def _check_answer(self, prompt: "Prompt") -> None:
        name = self.name
        # verl's schema may well say that a row has no ground truth.
        if prompt.answer is None and (
            name in BUILT_IN or self._config.answer_column or "reward_model" not in prompt.columns
        ):
            raise PostrainError(
                f"{prompt.where} has no {self._config.answer_column or 'answer'}, which reward.fn={name} needs. "
                "reward.answer_column names another column."
            )
        if name in BUILT_IN and isinstance(prompt.answer, list | dict):
            raise PostrainError(f"{prompt.where}: reward.fn={name} needs one answer, not {prompt.answer!r:.60}.")

    def calls(self, episodes: Sequence["Episode"], state: TrainerState) -> list[Arguments]:
        """Returns the arguments of one call for all the episodes, or in verl's form of one call for each."""
        if self.signature.form == "judge":
            return [{"sample": _for_judge(episode)} for episode in episodes]
        if self.signature.form == "trl":
            calls = [self._for_trl(episodes, state)]
        else:
            calls = list(map(self._for_verl, episodes))
        if self.signature.form == "verl_batch":
            calls = [{f"{key}s": [call[key] for call in calls] for key in _VERL_ARGUMENTS}]
        accepted = self.signature.accepted
        return [{key: value for key, value in call.items() if accepted is None or key in accepted} for call in calls]

    def _for_verl(self, episode: "Episode") -> Arguments:
        call = self._row(episode.prompt) | {"solution_str": episode.text}
        turns = sum(message["role"] == "assistant" for message in episode.messages)
        added = {"num_turns": 2 * turns, "rollout_reward_scores": episode.parts}  # verl counts both sides' turns
        if isinstance(call["extra_info"], dict):
            call["extra_info"] = {key: added[key] for key in added.keys() & self.signature.extras} | call["extra_info"]
        return call

    def _for_trl(self, episodes: Sequence["Episode"], state: TrainerState) -> Arguments:
        rows = [self._row(each.prompt) for each in episodes]
        call: Arguments = {key: [row.get(key) for row in rows] for key in set[str]().union(*rows)}
        call["prompts"] = [each.prompt.content for each in episodes]
        call["completions"] = [
            each.text if isinstance(each.prompt.content, str) else list(map(dict, each.messages)) for each in episodes
        ]
        call["completion_ids"] = [each.completion_ids for each in episodes]
        if "trainer_state" in self.signature.extras:
            call.setdefault("trainer_state", state)
        if ENDINGS in self.signature.extras:
            call[ENDINGS] = [_ending(each, self._config.pattern) for each in episodes]
        if self.name in BUILT_IN:
            call["generator"] = self._generator
        return call


def _for_judge(episode: "Episode") -> dict[str, Any]:
    """Returns what the judge is shown: the conversation without the model's reasoning, and the row's answer."""
    content = episode.agent_prompt or episode.prompt.content
    conversation = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    for message in episode.messages:
        shown: dict[str, Any] = {key: message[key] for key in ("role", "content", "tool_calls") if key in message}
        if message["role"] == "assistant":
            is_open = episode.starts_in_reasoning and message is episode.messages[-1]
            shown["content"] = after_reasoning(message["content"], is_open) or ""
        conversation.append(shown)
    sample: dict[str, Any] = {"conversation": conversation}
    if episode.completion.finish_reason == "length":
        sample["was_cut_off"] = True
    return sample | ({} if episode.prompt.answer is None else {"reference_answer": episode.prompt.answer})


def _ending(episode: "Episode", pattern: str | None) -> Ending:
    text = episode.messages[-1]["content"]
    return Ending(
        truncated=episode.completion.finish_reason == "length",
        in_reasoning=after_reasoning(text, episode.starts_in_reasoning) is None,
        earlier_turns=episode.text.removesuffix(text),
        text=text,
        pattern=pattern,
    )
