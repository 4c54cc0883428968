"""The last lines of a run that ends early: what is kept, and how to go on."""

import shlex
from concurrent.futures import CancelledError

from postrain.errors import PolicyDiverged
from postrain.guarding import GuardStop
from postrain.job import Job


def last_words(job: Job, cause: Exception, in_sweep: bool) -> str:
    """Empty if nothing is saved and the message of `cause` says all."""
    saved = max(job.folder.checkpoints(), default=0)
    kept = f"Step {saved} is saved." if saved else ""
    # A sweep and the guard give advice of their own, and a rehearsal always starts afresh.
    if in_sweep or isinstance(cause, GuardStop) or job.config.run.rehearsal:
        return kept
    command = f"same command with {shlex.quote(f'run.dir={job.folder.path}')}"
    if isinstance(cause, PolicyDiverged) and cause.version > 0:
        return f"{kept} The {command} and a lower optim.lr goes on from step {saved}.".strip()
    if not saved:
        return ""
    if isinstance(cause, CancelledError):
        return f"{kept} The {command} resumes the run."
    return f"{kept} Once the fault is mended, the {command} resumes the run."
