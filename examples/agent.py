"""An agent on the `openai` client, for the experiment `agent`. It works with any OpenAI-compatible server."""

import json

from openai import AsyncOpenAI

_FACTOR = {"type": "integer", "description": "A factor."}
_MULTIPLY = {
    "name": "multiply",
    "description": "Multiplies two numbers.",
    "parameters": {"type": "object", "properties": {"a": _FACTOR, "b": _FACTOR}, "required": ["a", "b"]},
}
_TOOLS = [{"type": "function", "function": _MULTIPLY}]


def _run_tool(name: str, arguments: str) -> str:
    if name != "multiply":
        return f"Error: there is no tool {name}."
    try:
        factors = json.loads(arguments)
        return str(int(factors["a"]) * int(factors["b"]))
    except (ValueError, TypeError, KeyError, OverflowError):
        return "Error: multiply takes the integers a and b."


async def agent(client: AsyncOpenAI, row: dict) -> float:
    """Lets the model call the tool once, and rewards an answer that is the product and nothing else."""
    messages = list(row["prompt"])
    for _ in range(2):
        response = await client.chat.completions.create(model="policy", messages=messages, tools=_TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return float(message.content.strip() == row["answer"])
        messages.append(message)
        for call in message.tool_calls:
            result = _run_tool(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
