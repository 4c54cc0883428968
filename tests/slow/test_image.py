"""Runs the Dockerfile's steps in order, in a folder instead of a container: `make check-image`.

This machine stands in for the base image and its apt packages, so it needs the CUDA 13 toolkit and a C++ compiler.
Build arguments are read from the environment. FlashInfer's kernels, which take several GB, are downloaded only with
`DOWNLOAD_OPTIONS=`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from string import Template

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DOWNLOAD_OPTIONS = os.environ.get("DOWNLOAD_OPTIONS", "--dry-run")
# The variables that would let the project's own environment into the image.
HIDDEN = ("PYTHONPATH", "VIRTUAL_ENV", "LD_LIBRARY_PATH", "PYTEST_CURRENT_TEST")


def instructions():
    """Each of the Dockerfile's keywords, with the rest of its line."""
    lines = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]


def is_in_context(path):
    """Whether Docker would send this file. The last pattern that matches it, or a folder above it, decides."""
    relative = path.relative_to(ROOT)
    sent = True
    for pattern in (ROOT / ".dockerignore").read_text().split():
        if any(fnmatch(str(part), pattern.removeprefix("!")) for part in (relative, *relative.parents[:-1])):
            sent = pattern.startswith("!")
    return sent


class Image:
    def __init__(self, root):
        self.root = root
        self.folder = root
        self.environment = {name: value for name, value in os.environ.items() if name not in HIDDEN}
        self.environment |= {
            "PATH": os.pathsep.join([f"{sys.base_prefix}/bin", "/usr/local/cuda/bin", os.defpath]),
            "DOWNLOAD_OPTIONS": DOWNLOAD_OPTIONS,
            "FLASHINFER_WORKSPACE_BASE": str(root),
        }
        self.outputs = {}
        self.command = []

    def apply(self, keyword, text):
        print(f"{keyword} {text}", flush=True)
        text = re.sub(r"(?<![\w/])(?=/opt/|/workspace\b)", str(self.root), text)
        if keyword == "FROM" or text.startswith("apt-get"):
            print("  not run: this machine stands in for it")
        elif keyword == "RUN":
            self.outputs[text] = self.run("sh", "-c", text)
        elif keyword in ("ENV", "ARG"):
            self._assign(shlex.split(text), overwrite=keyword == "ENV")
        elif keyword == "WORKDIR":
            self.folder = Path(text)
            self.folder.mkdir(parents=True)
        elif keyword == "COPY":
            self._copy(*text.split())
        else:
            assert keyword == "CMD", f"This check does not know {keyword}."
            self.command = json.loads(text)

    def _assign(self, assignments, overwrite):
        for name, value in (each.split("=", 1) for each in assignments):
            if overwrite or name not in self.environment:
                self.environment[name] = Template(value).substitute(self.environment)

    def _copy(self, *names):
        *sources, destination = names
        for source in (ROOT / name for name in sources):
            assert is_in_context(source), f".dockerignore leaves out {source.name}."
            if source.is_dir():
                shutil.copytree(source, self.folder / destination, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, self.folder / destination)

    def attempt(self, *command, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=self.folder, env=self.environment | variables, **options)

    def run(self, *command):
        result = self.attempt(*command)
        assert result.returncode == 0, result.stdout[-6000:]
        return result.stdout

    def output_of(self, words):
        (output,) = (output for step, output in self.outputs.items() if words in step)
        return output


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    try:
        for keyword, text in instructions():
            image.apply(keyword, text)
        yield image
    finally:
        shutil.rmtree(image.root)  # pytest would keep these 11 GB for three runs


def test_the_build_ends_with_an_import_check_that_passes(image):
    *_, last = image.outputs.values()
    print(last)
    assert re.search("These import together: .*transformer-engine", last)


def test_the_import_check_refuses_a_second_cudnn_and_says_what_helps(image, tmp_path):
    (own,) = image.root.glob("opt/venv/lib/*/site-packages/nvidia/cudnn/lib")
    shutil.copy(own / "libcudnn.so.9", tmp_path / "libcudnn.so")
    for part in own.glob("libcudnn_*"):
        (tmp_path / part.name).symlink_to(part)
    check = f"python {image.root}/opt/postrain/check_imports.py"
    refused = image.attempt("sh", "-c", check, LD_LIBRARY_PATH=str(tmp_path))
    assert refused.returncode == 1
    assert f"{tmp_path}/libcudnn.so is loaded beside PyTorch's own" in refused.stdout
    (advice,) = re.findall("^export .*", refused.stdout, re.MULTILINE)
    advised = image.attempt("sh", "-c", f"{advice}; {check}", LD_LIBRARY_PATH=str(tmp_path))
    assert advised.returncode == 0, advised.stdout


def test_the_image_has_the_versions_that_the_tests_run_with():
    tested, in_image = (
        dict(line.split("==") for line in (ROOT / name).read_text().split())
        for name in ("requirements.lock", "requirements-gpu.lock")
    )
    assert {name for name in tested.keys() & in_image.keys() if tested[name] != in_image[name]} == set()


def test_the_build_asks_for_the_kernels_of_the_pinned_flashinfer(image):
    (pinned,) = re.findall("flashinfer-python==(.*)", (ROOT / "requirements-gpu.lock").read_text())
    assert f"flashinfer-cubin=={pinned}\n" in image.output_of("download-kernels")
    assert f"flashinfer-jit-cache=={pinned}+cu130\n" in image.output_of("download-kernels")


@pytest.mark.skipif("--dry-run" in DOWNLOAD_OPTIONS, reason="FlashInfer's kernels were not downloaded")
def test_the_image_holds_blackwells_attention_kernels(image):
    program = (
        "from flashinfer.artifacts import ArtifactPath; from flashinfer.jit.env import FLASHINFER_CUBIN_DIR;"
        "print(*(FLASHINFER_CUBIN_DIR / ArtifactPath.TRTLLM_GEN_FMHA).glob('*Sm100*.cubin'))"
    )
    assert "/site-packages/flashinfer_cubin/" in image.run("python", "-c", program)


def test_the_default_command_prints_the_help(image):
    assert "doctor" in image.run(*image.command)


def test_the_image_has_what_the_kuberay_job_needs(image):
    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]
    assert image.run("ray", "--version").split()[-1] == job["rayClusterSpec"]["rayVersion"]
    image.run("python", "-c", "import ray.dashboard.optional_deps, ray.dashboard.modules.job.job_head")
    program = "import sys; from postrain.hydra_config import load_config; print(load_config(sys.argv[1:]).devices)"
    assert image.run("python", "-c", program, *job["entrypoint"].split()[3:]).split()[-1] == "16"


def test_both_engines_train_in_the_image(image):
    """On the CPU. The run's own checks end it if the sampler has imported Transformer Engine."""
    image.run("python", "-m", "postrain.run", "+experiment=smoke", "cluster.device=cpu", "run.dir=smoke")
    assert (image.folder / "smoke/metrics.jsonl").read_text()
