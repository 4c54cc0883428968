"""`postrain.run` on one replica, which also prints how full the sampler's batch was.

For each sampling, a line of JSON lists every call's seconds and its number of sequences under way.
"""

import json
import time
from typing import Any

from postrain import run
from postrain.cluster.samplers import Replica
from postrain.support.shutdown import run_and_leave

PREFIX = '{"calls"'


def main() -> None:
    generate = Replica.generate
    under_way = set[int]()
    calls: list[tuple[float, int]] = []

    def timed_generate(replica: Replica, new: Any, *others: Any) -> Any:
        under_way.update(new)
        began = time.perf_counter()
        ended = generate(replica, new, *others)
        calls.append((time.perf_counter() - began, len(under_way)))
        under_way.difference_update(ended)
        if not under_way:
            print("\n" + json.dumps({"calls": calls}), flush=True)
            calls.clear()
        return ended

    Replica.generate = timed_generate  # type: ignore[assignment, method-assign]
    run.main()


if __name__ == "__main__":
    run_and_leave(main)
