"""`postrain.run`, after whose last step the trainer copies a tensor that it should share, and is audited again."""

from dataclasses import replace

import ray

from postrain.errors import PostrainError
from postrain.run import main
from postrain.session import Session
from postrain.support.shutdown import run_and_leave

train = Session._train


def train_and_break(session, job):
    def copy_one(host):
        from postrain.trainer.model import frozen_weights

        frozen = next(frozen for frozen in frozen_weights(host._engine.model) if frozen.mapped)
        frozen.mapped = replace(frozen.mapped, scales=frozen.mapped.scales.clone())

    train(session, job)
    running = session.load(job)
    ray.get(running.engines.trainers.actors[0].handle.__ray_call__.remote(copy_one))
    try:
        running.audit(job, "after_the_copy")
    except PostrainError as error:
        print(f"Refused: {error}", flush=True)


if __name__ == "__main__":
    Session._train = train_and_break
    run_and_leave(main)
