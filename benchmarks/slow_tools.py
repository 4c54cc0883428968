"""A tool and an agent that wait for as many seconds as WAIT_S says."""

import os
import time


def wait() -> str:
    """Waits."""
    time.sleep(float(os.environ["WAIT_S"]))
    return "1"


async def agent(client, row) -> None:
    messages = list(row["prompt"])
    first = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message
    messages += [first, {"role": "tool", "content": wait(), "tool_call_id": "a"}]
    await client.chat.completions.create(model="policy", messages=messages)
