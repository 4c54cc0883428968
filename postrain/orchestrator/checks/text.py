"""Tokens for the checks to compute on."""

from itertools import cycle, islice

from postrain.orchestrator.job import Job
from postrain.samples import Completion, Sample


def natural_text(job: Job, length: int, skip: int = 0) -> list[int]:
    """Returns the run's own prompts end to end, after `skip` tokens. On natural text, rounding changes few routes."""
    prompts = job.task.prompts.draw(0, 64).prompts
    return list(islice(cycle(token for prompt in prompts for token in prompt.ids), skip, skip + length))


def as_sample(ids: list[int], prompt_length: int) -> Sample:
    completion = ids[prompt_length:]
    logprobs = [0.0] * len(completion)
    return Sample(ids[:prompt_length], Completion(completion, logprobs, "length", 0), -1.0, teacher_logprobs=logprobs)
