"""Keeps tokens, keys and passwords out of what is printed, saved or uploaded."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
_VARIABLE = re.compile(r".*(TOKEN|KEY|SECRET|PASSWORD)")
_SETTING = re.compile(r"(.*_)?((api|access|secret)_?key|(access|auth|api|hf|hub)_token|secret|password)|token", re.I)
_IN_TEXT = re.compile(
    r"(?<=://)[^/@\s]+(?=@)"  # a URL's user and password
    r"|(?:(?<=[?&]token=)|(?<=[?&]key=)|(?<=[?&]api_key=))[^&\s]+"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|(?:sk-|wandb_v1_)[\w-]{30,})"
)
_SHORTEST = 12  # a shorter value could well be an ordinary word


def redacted(value: Any) -> Any:
    """Returns a copy of a text, or of nested lists and dictionaries, with `<hidden>` in place of each secret.

    A secret is known by its setting's name, by its form, or as the value of an environment variable such as HF_TOKEN.
    """
    if isinstance(value, dict):
        return {key: HIDDEN if item and _SETTING.fullmatch(str(key)) else redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST and _VARIABLE.fullmatch(name):
            value = value.replace(secret, HIDDEN)
    return _IN_TEXT.sub(HIDDEN, value)
