"""The doctor's page when something is wrong. tests/end_to_end/test_smoke.py has it load real engines."""

from contextlib import contextmanager

import pytest
import torch

from postrain.cluster.faults import ActorCrashed
from postrain.doctor.command import examine
from postrain.doctor.settings import with_a_model
from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.orchestrator.checks.stages import Stage
from postrain.orchestrator.job import Job
from tests.support.commands import command

TOKEN = "hf_" + "x7" * 17


def saved_page(run):
    return (run / "doctor/page.txt").read_text()


def examine_in(run, *arguments):
    examine(load_config(with_a_model([f"run.dir={run}", *arguments])), arguments)


def fail_after_ray(monkeypatch, error, log):
    @contextmanager
    def launched(job, passed):
        passed(Stage.RAY, None)
        job.folder.logs.mkdir(exist_ok=True)
        (job.folder.logs / "trainer-0.log").write_text("all is well\n")
        (job.folder.logs / "trainer-1.log").write_text(log)
        raise error
        yield

    monkeypatch.setattr("postrain.orchestrator.startup.launched", launched)


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 1), (3, 2), (8, 8), (16, 8)])
def test_with_gpus_it_takes_a_bfloat16_model_that_divides_among_them(monkeypatch, tmp_path, gpus, ranks):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    config = Job(load_config(with_a_model([f"run.dir={tmp_path}"]))).config
    assert (config.cluster.device, config.model.dtype, config.devices) == ("cuda", "bfloat16", ranks)
    assert config.trainer.ep == config.rollout.tp == ranks


def test_engines_on_gpus_of_their_own_get_half_each(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert load_config(with_a_model(["cluster.colocate=false"])).devices == 8


def test_from_a_login_node_it_asks_which_of_the_clusters_devices_to_test(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(PostrainError, match=r"cluster\.device=cuda"):
        with_a_model(["cluster.address=auto"])
    assert load_config(with_a_model(["cluster.address=auto", "cluster.device=cuda"])).model.path == "tiny-qwen"


def test_the_users_device_and_model_come_first(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert load_config(with_a_model(["cluster.device=cpu"])).model.path == "tiny-glm"
    assert load_config(with_a_model(["lora.rank=32"])).lora.rank == 32
    for arguments in (["+experiment=quickstart"], ["model.path=owner/model", "data.train=prompts.jsonl"]):
        assert with_a_model(arguments) == arguments


def test_gpus_that_pytorch_cannot_use_are_a_failure(monkeypatch, tmp_path):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(PostrainError, match="A check failed: GPUs"):
        examine_in(tmp_path)
    assert "It needs a driver for CUDA 13" in saved_page(tmp_path)
    assert "too old" in saved_page(tmp_path)


def test_an_installation_without_pytorch_still_gets_a_page(tmp_path, pytestconfig):
    arguments = ("torch", "postrain", "doctor", f"run.dir={tmp_path}")
    output = command("tests.support.without", *arguments, cwd=pytestconfig.rootpath, fails=True)
    assert saved_page(tmp_path) in output
    assert "FAILED     libraries        ModuleNotFoundError" in output
    assert "not run    GPUs, model and data, Ray" in output
    assert "send us this page" in output


def test_a_crash_shows_the_end_of_that_ranks_log_and_no_secret(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "short")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("VLLM_MIRROR", "https://user:hunter2@example.invalid")
    log = "early\n" + "busy\n" * 30 + f"{'.' * 280} {TOKEN}\nNCCL error\n"
    fail_after_ray(monkeypatch, ActorCrashed(f"trainer-1 failed in build. {TOKEN}", ["trainer-1"]), log)
    config = load_config(with_a_model([f"run.dir={tmp_path}", "cluster.device=cpu"]))
    with pytest.raises(PostrainError, match="A check failed: placement"):
        examine(config, ["+data.template_args.api_key=sesame", "data.generator={password:sesame}", "lora.rank=8"])
    page = saved_page(tmp_path)
    for shown in ("passed     Ray", "trainer-1 failed in build", "NCCL error", "NCCL_DEBUG=INFO", "lora.rank=8"):
        assert shown in page
    printed = capsys.readouterr().out
    for hidden in ("early", "all is well", "x7", "=short", "hunter2", "sesame"):
        assert hidden not in page + printed


def test_an_interruption_leaves_a_page_that_says_where(monkeypatch, tmp_path):
    fail_after_ray(monkeypatch, KeyboardInterrupt(), "waiting for rank 0\n")
    with pytest.raises(KeyboardInterrupt):
        examine_in(tmp_path, "cluster.device=cpu")
    assert "FAILED     placement        It was interrupted." in saved_page(tmp_path)
    assert "The end of " in saved_page(tmp_path)


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PostrainError, match="file/doctor"):
        examine_in(tmp_path / "file", "cluster.device=cpu")
