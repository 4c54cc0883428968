"""Tells the user whether the held-out prompts really are held out, from the training data and from the adapter."""

from postrain.monitor.console import say
from postrain.orchestrator.resume import checkpoint_of
from postrain.orchestrator.starting_point import StartingPoint
from postrain.tasks.data.prompts import Prompts


def held_out_trained_on(prompts: Prompts, start: StartingPoint) -> list[bool] | None:
    """Returns for each held-out prompt whether the starting adapter was trained on it, or None if that is not known."""
    return None if start.trained_prompts is None else prompts.held_out_keys.found_in(start.trained_prompts)


def describe_held_out(prompts: Prompts, start: StartingPoint) -> None:
    """Prints what is missing from the held-out prompts, and which of them training has seen or would see."""
    if not prompts.held_out:
        if start.config.eval.size:
            say("data.eval is not set, so there is no held-out evaluation.")
        return
    if prompts.held_out_too_long:
        limit = "rollout.max_prompt_tokens" + ", or with their completions both limits together," * start.config.is_sft
        say(f"{prompts.held_out_too_long} held-out prompts exceed {limit} and are left out.")
    if start.progress.step < start.config.run.steps:
        for message in (message for overlap in prompts.overlaps for message in overlap.messages()):
            say(message)
    if start.origin is None or (checkpoint := checkpoint_of(start.origin)) is None:
        return
    if (seen := held_out_trained_on(prompts, start)) is None:
        say(f"{checkpoint.folder} does not list the prompts that it has seen. Some may be held-out ones.")
    elif any(seen):
        say(
            f"Warning: {checkpoint.folder} was trained on {sum(seen)} of the {len(seen)} held-out prompts, "
            "so their scores are not held out. Set data.eval and eval.size to prompts that it has not seen."
        )
    if similar := prompts.held_out_keys.count_similar(start.trained_prompts or ()):
        say(
            f"Warning: {checkpoint.folder} was trained on the text of {similar} of the "
            f"{len(prompts.held_out)} held-out prompts, with other system messages, tools or columns for the "
            "environment."
        )
