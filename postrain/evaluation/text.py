"""An evaluation's result, as the `evaluate` command prints it."""

from postrain.evaluation.estimates import Json
from postrain.monitor.console import figure

_CHANGES_SHOWN = 5  # of the losses, and of the gains
_PROMPT_CHARACTERS = 70


def _interval(estimate: Json, sign: str = "") -> str:
    ends = (figure(estimate[end], f"{sign}.3f") for end in ("low", "high"))
    return f"{figure(estimate['value'], f'{sign}7.3f')}  ({' to '.join(ends)})"


def _lines(estimates: Json | None) -> list[str]:
    return [f"{name:<9}{_interval(each)}" for name, each in estimates.items()] if estimates else ["No reward."]


def _prompts(counts: Json) -> str:
    distinct = f" ({counts['distinct_prompts']} distinct)" if counts["distinct_prompts"] < counts["prompts"] else ""
    return f"{counts['prompts']} prompts{distinct}"


def _one_policy(result: Json) -> list[str]:
    lines = [
        f"{result['adapter'] or 'The base model'}: {_prompts(result)} x {result['samples']} samples "
        f"at temperature {result['temperature']:g}, {result['failed']} without a reward. With 95% intervals:",
        *_lines(result["estimates"]),
    ]
    if trained_on := result["trained_on"]:
        lines.append(f"The adapter was trained on {trained_on} of these prompts.")
        if held_out := result["held_out_estimates"]:
            lines += [f"On the other {result['prompts'] - trained_on}:", *_lines(held_out)]
    if len(result["sets"]) > 1:
        for name, each in result["sets"].items():
            lines += [f"On {name}, {_prompts(each)}:", *_lines(each["estimates"])]
    return [*lines, f"The samples are in {result['sample_file']}"]


def _difference(name: str, found: Json | None) -> str:
    if found is None:
        return f"{name}  no prompt has a reward under both"
    return (
        f"{name}{_interval(found, '+')}  {found['better']} of {found['prompts']} prompts better, {found['worse']} worse"
    )


def _change(change: Json) -> str:
    prompt = change["prompt"]
    text = " ".join((prompt if isinstance(prompt, str) else prompt[-1]["content"]).split())
    rewards = " -> ".join(figure(change[key], ".3f") for key in ("before", "after"))
    return f"  {rewards}  {change['set']}, row {change['row']}: {text:.{_PROMPT_CHARACTERS}}"


def _comparison(result: Json) -> list[str]:
    differences = {"all": result["difference"]} | (result["set_differences"] if len(result["sets"]) > 1 else {})
    width = max(8, *map(len, differences)) + 1
    lines = ["The first's reward less the second's, with a paired 95% interval:"]
    lines += [_difference(name.ljust(width), found) for name, found in differences.items()]
    losses = [change for change in result["changed"] if change["after"] < change["before"]]
    gains = [change for change in reversed(result["changed"]) if change["after"] > change["before"]]
    for title, changes in (("losses", losses), ("gains", gains)):
        if changes:
            more = f" (--json lists all {len(changes)})" if len(changes) > _CHANGES_SHOWN else ""
            lines += [f"The largest {title}{more}:", *map(_change, changes[:_CHANGES_SHOWN])]
    return lines


def as_text(result: Json) -> str:
    """Returns what `evaluate` or `compare` has found."""
    if "against" not in result:
        return "\n".join(_one_policy(result))
    return "\n".join([*_one_policy(result), "", *_one_policy(result["against"]), "", *_comparison(result)])
