"""`python -m tests.support.tracing.unexecuted LINES` prints the statements of postrain that are not in that file."""

import sys
from collections import defaultdict
from pathlib import Path

from coverage import Coverage


def unexecuted(record):
    ran = defaultdict(set)
    for entry in record.read_text().splitlines():
        line, _, path = entry.partition(" ")
        ran[path].add(int(line))
    coverage = Coverage(data_file=None)
    coverage.get_data().add_lines(ran)
    for path in sorted(Path("postrain").rglob("*.py")):
        source = path.read_text().splitlines()
        _, _, missing, _ = coverage.analysis(str(path.absolute()))
        yield from (f"{path}:{line}: {source[line - 1].strip()}" for line in missing)


if __name__ == "__main__":
    print(*unexecuted(Path(sys.argv[1])), sep="\n")
