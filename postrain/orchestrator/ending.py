"""What a run that ends early keeps, and what its last lines advise."""

import shlex

from postrain.cluster.trainers import TrainerGroup
from postrain.errors import PolicyDiverged, PostrainError, first_line
from postrain.guard.actions import GuardStop
from postrain.orchestrator.job import Job
from postrain.orchestrator.starting_point import StartingPoint
from postrain.signals import StopRequested
from postrain.store.run_folder import RunFolder

DIVERGED = "diverged"


def last_sound_version(folder: RunFolder, start: int) -> int:
    """Returns the newest adapter that is known to have given finite logprobs, in an attempt that began at step `start`.

    In async mode not every version samples.
    """
    lines = folder.read_metrics()
    sampled = [line["step"] - 1 - line.get("staleness_min", line["staleness"]) for line in lines if "staleness" in line]
    evaluated = [line["step"] for line in lines if "time/eval" in line]
    trained_on = [line["step"] - 1 for line in lines if "loss" in line and "staleness" not in line]  # in SFT
    # A resume after a divergence has cut the metrics that vouched for its checkpoint.
    fallen_back_to = [start] * any(step > start for step in folder.steps_set_aside(DIVERGED))
    return int(max([0, *sampled, *evaluated, *trained_on, *fallen_back_to]))


def go_back_before(divergence: PolicyDiverged, job: Job, start: StartingPoint, trainers: TrainerGroup) -> bool:
    """Keeps a resume, and whoever serves the run's adapter, from weights that an update has ruined.

    Returns whether there were any. What it has found and done goes into the notes of `divergence`.
    """
    sound = last_sound_version(job.folder, start.progress.step)
    if divergence.version <= sound:
        if divergence.version > 0:
            divergence.add_note("That adapter has given finite ones before, so the sampler's GPU may be at fault.")
        return False
    divergence.add_note("Most likely optim.lr is too high.")
    for path in job.folder.set_aside(DIVERGED, after=sound):
        divergence.add_note(f"A checkpoint that may have the bad update is set aside, as {path}")
    try:
        job.next_start(start).load_into(trainers, job.objective)
        trainers.write_adapter(job.folder.adapter)
    except PostrainError as failure:
        divergence.add_note(f"Do not serve {job.folder.adapter}, which was not replaced: {first_line(failure)}")
    return True


def last_words(job: Job, cause: Exception, went_back: bool, in_sweep: bool) -> str:
    """Returns which step is saved and how to go on, or nothing if none is and the message of `cause` says all."""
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
