import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.commands import smoke

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Installs a copy of the working tree, as a `wheel` or from a `git` URL, and returns the folder to import from."""
    scratch = tmp_path_factory.mktemp("install")
    source = scratch / "source"
    shutil.copytree(ROOT / "postrain", source / "postrain", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def run(*arguments):
        subprocess.run(arguments, cwd=source, check=True, capture_output=True)

    def make(form):
        uv = (sys.executable, "-m", "uv", "--offline", "--cache-dir", scratch / "uv")
        target = scratch / form
        here = ("--no-build-isolation", "--python", sys.executable)
        if form == "wheel":
            run(*uv, "build", "--wheel", *here)
            (package,) = source.glob("dist/*.whl")
        else:
            run("git", "init")
            run("git", "add", ".")
            run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Copy")
            package = f"git+{source.as_uri()}"
        run(*uv, "pip", "install", "--no-deps", *here, "--target", target, package)
        return target

    return make


@pytest.fixture(scope="session")
def traced(install, tmp_path_factory):
    """One whole smoke run from an installed wheel, with a long TMPDIR, and under strace where there is one."""
    scratch = tmp_path_factory.mktemp("smoke")
    package = install("wheel")
    trace = scratch / "trace"
    prefix = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", trace) if shutil.which("strace") else ()
    (temporary := scratch / ("long" * 30)).mkdir()
    settings = ("run.steps=12", "checkpoint.every=4")
    output = smoke(scratch / "run", *settings, prefix=prefix, PYTHONPATH=package, TMPDIR=temporary)
    return SimpleNamespace(run=scratch / "run", output=output, trace=trace, package=package, temporary=temporary)
