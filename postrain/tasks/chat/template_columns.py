"""The columns that TRL, verl and transformers hand to the chat template, and those with images or other media."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from postrain.errors import PostrainError
from postrain.tasks.chat.messages import Messages, decode_if_json
from postrain.tasks.column_names import first_of

_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
TEMPLATE_COLUMNS = ("tools", "documents", "enable_thinking", "chat_template_kwargs")
# `+data.template_args.NAME=null` makes an ordinary column of each of these.
SPECIAL_COLUMNS = TEMPLATE_COLUMNS + _MEDIA_COLUMNS

_MEDIA_KEYS = {"bytes", "path", "url", "array", "image", "image_url", "video", "audio"}
_MEDIA_TEXT = re.compile(
    r"^data:(image|video|audio)/"
    r"|\.(?i:png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov|wav|mp3|flac)($|[?#])"
    r"|^(iVBORw0KGgo|/9j/|R0lGOD|UklGR)"  # how PNG, JPEG, GIF, WebP and WAV begin in base64
)
_FORMS = {
    "tools": "a list of function schemas, each with a description or parameters",
    "documents": 'a list of objects that each have a "text"',
    "enable_thinking": "true or false",
}
_PLACEHOLDER = re.compile("<(image|video|audio)>")  # verl's


def ordinary_advice(column: str) -> str:
    return f"If the column is not meant for the model, set +data.template_args.{column}=null."


def special_columns(row: Mapping[str, Any], ordinary: Collection[str]) -> dict[str, Any]:
    """Returns the special columns, in whichever case they are spelled, under their usual names. NaN is no value."""
    names = [name for name in row if name not in ordinary and name.strip().casefold() in SPECIAL_COLUMNS]
    values = {
        name: row[found] for name in SPECIAL_COLUMNS if name not in ordinary and (found := first_of([name], names))
    }
    return {name: value for name, value in values.items() if not (isinstance(value, float) and math.isnan(value))}


def unused_notices(special: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[str]:
    """Returns a notice for each special column that has a value, but not one that the template could be given."""
    unused = [
        name for name in special if name not in (*arguments, "chat_template_kwargs") and decode_if_json(special[name])
    ]
    reasons = {name: f"it is not {form}" for name, form in _FORMS.items()}
    return [
        f"The model does not see the column {name}, as {reasons.get(name, 'postrain trains on text alone')}. "
        + ordinary_advice(name)
        for name in unused
    ]


def _is_media(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_media, value))
    if isinstance(value, dict):
        return any(value.get(key) is not None for key in _MEDIA_KEYS)
    if isinstance(value, str):
        return _MEDIA_TEXT.search(value) is not None
    return not isinstance(value, int | float | None)  # bytes, or what the datasets library has decoded


def refuse_media(row: Mapping[str, Any], content: str | Messages, where: str) -> None:
    """A column of such a name that holds something else, such as the name of a container's image, is ordinary."""
    for column in _MEDIA_COLUMNS:
        value = decode_if_json(row.get(column))
        if _is_media(value) or (isinstance(value, list | str) and value and _PLACEHOLDER.search(str(content))):
            raise PostrainError(
                f"{where} has the column {column}, but postrain trains on text alone. {ordinary_advice(column)}"
            )


def _is_tool(value: Any) -> bool:
    """Whether it is a function's schema, with or without OpenAI's wrapper, and not just a record with a name."""
    if not isinstance(value, dict):
        return False
    described = any(key in value for key in ("description", "parameters", "input_schema", "inputSchema"))
    return isinstance(value.get("function"), dict) or value.get("type") == "function" or ("name" in value and described)


def _objects(value: Any) -> list[Any]:
    """Returns a list's entries. The list, or each entry, may be JSON text."""
    value = decode_if_json(value)
    return list(map(decode_if_json, value)) if isinstance(value, list) else [value] if isinstance(value, dict) else []


def _tools(value: Any, where: str) -> list[Any]:
    tools = _objects(value)
    if isinstance(decode_if_json(value), str) and re.match(r"\s*\[\s*\{", value):
        raise PostrainError(
            f"{where}: the column tools is not valid JSON. Write it with json.dumps. {ordinary_advice('tools')}"
        )
    if not any(map(_is_tool, tools)):
        return []
    if odd := [tool for tool in tools if not isinstance(tool, dict)]:
        raise PostrainError(f"{where}: each of the tools must be a function's JSON schema, not {odd[0]!r:.60}.")
    return tools


def tools_are_described(tools: list[Any], content: str | Messages) -> bool:
    """Whether a system message names every tool, as data for a template without a place for tools does."""
    system = "" if isinstance(content, str) else "".join(m["content"] for m in content if m["role"] == "system")
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
    return all(str(function.get("name")) in system for function in functions)


def template_arguments(row: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns what the row gives the chat template. A column that only shares a name, as `tools: ["saw"]`, is left."""
    arguments: dict[str, Any] = {}
    if tools := _tools(row.get("tools"), where):
        arguments["tools"] = tools
    documents = _objects(row.get("documents"))
    if documents and all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in documents):
        arguments["documents"] = documents
    thinking = row.get("enable_thinking")
    thinking = decode_if_json(thinking.lower()) if isinstance(thinking, str) else thinking  # a spreadsheet writes TRUE
    if thinking in (True, False):
        arguments["enable_thinking"] = bool(thinking)
    if switches := decode_if_json(row.get("chat_template_kwargs")):
        if not isinstance(switches, dict):
            raise PostrainError(f"{where}: chat_template_kwargs must be an object in JSON, not {switches!r:.60}.")
        given = {name: value for name, value in switches.items() if value is not None}
        arguments |= {name: value for name, value in given.items() if value or name not in ("tools", "documents")}
    return arguments
