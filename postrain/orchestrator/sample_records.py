"""The lines of the files in `samples/` and `eval/`, which docs/files.md describes."""

import json
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from postrain.samples import Sample, by_episode
from postrain.tasks.data.prompts import Prompts
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.reward import ScoredEpisode
from postrain.tasks.sequences import TokenSequence
from postrain.tasks.summary import Group

Record = dict[str, Any]


def sample_records(groups: Sequence[Group], samples: Iterable[Iterable[Sample]]) -> list[Record]:
    """Returns a line for each of a step's episodes. One that has failed has no sample, and so no advantage."""
    flat = [sample for group in samples for sample in group]
    advantages = (_advantage([flat[index] for index in episode]) for episode in by_episode(flat))
    return [
        _record(episode, number) | ({"advantage": None} if episode.failure else next(advantages))
        for number, group in enumerate(groups)
        for episode in group
    ]


def _advantage(samples: Sequence[Sample]) -> Record:
    """Returns an episode's `advantage`. If each token has its own, that is their mean."""
    if not isinstance(samples[0].advantage, list):
        return {"advantage": samples[0].advantage}
    values = [value for sample in samples if isinstance(sample.advantage, list) for value in sample.advantage]
    return {"advantage": fmean(values), "token_advantages": values}


def eval_records(groups: Sequence[Group], prompts: Prompts) -> list[Record]:
    """Returns a line for each episode on the held-out prompts."""
    sets = prompts.held_out_sets
    return [
        {"set": sets[number]} | _record(episode, number) for number, group in enumerate(groups) for episode in group
    ]


def _tokens(sequence: TokenSequence, with_versions: bool) -> Record:
    completion = sequence.completion
    record: Record = {
        "prompt_ids": sequence.prompt_ids,
        "completion_ids": completion.ids,
        "logprobs": completion.logprobs,
    }
    if completion.mask is not None:
        record["mask"] = list(map(int, completion.mask))
    if with_versions:
        record["policy_versions"] = completion.token_versions
    return record | ({"sampled_ids": completion.labels} if completion.replaced else {})


def plain(value: Any) -> Any:
    """Returns a row's value as JSON can hold it. A date, for example, becomes text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=str)


def _record(episode: Episode, group: int) -> Record:
    prompt = episode.prompt
    oldest = min(each.completion.policy_version for each in episode.sequences)
    carried = any(set(each.completion.token_versions) - {oldest} for each in episode.sequences)
    sequences = [_tokens(each, with_versions=carried) for each in episode.sequences]
    record: Record = {
        "source": prompt.source,
        "row": prompt.index,
        "group": group,
        "prompt": prompt.content,
        "completion": episode.text,
        "answer": plain(prompt.answer),
        "reward": episode.reward,
        "rewards": episode.parts,
        "info": episode.info if isinstance(episode, ScoredEpisode) else {},
        "finish_reason": episode.completion.finish_reason,
        "policy_version": oldest,
        **sequences[0],
    }
    optional = {
        "failure": episode.failure,
        "agent_prompt": episode.agent_prompt,
        "messages": None if episode.completion.mask is None else episode.messages,
        "sequences": sequences if episode.more_sequences else None,
    }
    return record | {name: value for name, value in optional.items() if value is not None}
