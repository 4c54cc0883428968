"""What a run that ends early keeps, and what its last lines advise."""

import shlex

from postrain.guard.actions import GuardStop
from postrain.orchestrator.job import Job
from postrain.signals import StopRequested

DIVERGED = "diverged"


def last_sound_version(job: Job) -> int:
    """The newest adapter that is known to have given finite logprobs. In async mode not every version samples."""
    lines = job.folder.read_metrics()
    sampled = [line["step"] - 1 - line["staleness"] for line in lines if "staleness" in line]
    evaluated = [line["step"] for line in lines if "eval/reward" in line]
    # A resume after a divergence has cut the metrics that vouched for its checkpoint.
    start = job.progress.step
    fallen_back_to = [start] * any(step > start for step in job.folder.steps_set_aside(DIVERGED))
    return int(max([0, *sampled, *evaluated, *fallen_back_to]))


def last_words(job: Job, cause: Exception, went_back: bool, in_sweep: bool) -> str:
    """Empty if nothing is saved and the message of `cause` says all."""
    saved = max(job.folder.checkpoints(), default=0)
    kept = f"Step {saved} is saved." if saved else ""
    if in_sweep or job.config.run.rehearsal:  # the one gives advice of its own, and the other always starts afresh
        return kept
    command = f"same command with {shlex.quote(f'run.dir={job.folder.path}')}"
    if isinstance(cause, GuardStop):
        return f"{kept} The {command} and those settings resumes the run.".strip()
    if went_back:
        return f"{kept} The {command} and a lower optim.lr goes on from step {saved}.".strip()
    if not saved:
        return ""
    if isinstance(cause, StopRequested):
        return f"{kept} The {command} resumes the run."
    return f"{kept} Once the fault is mended, the {command} resumes the run."
