"""Other people's files run no code, and the user's secrets go nowhere."""

import pickle
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.judge_server import JudgeServer, by_length
from postrain.adapter.peft import AdapterFile, save_adapter
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.evaluation import config_of_run
from postrain.evaluation.evaluator import Evaluator
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.monitor.console import say
from postrain.monitor.wandb_log import WandbLog
from postrain.orchestrator.job import Job
from postrain.store.checkpoints import Manifest, Progress, SavedPart, file_checksum, read_manifest, write_manifest
from postrain.store.run_folder import RunFolder
from postrain.tasks.user_code import describe
from tests.support.models import add_own_code, make_config, random_adapter, spec_for
from tests.support.stored import STORED_RUN, stored_config
from tests.support.teacher_server import teacher_server


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_adapter_is_refused_unread(models, tmp_path):
    spec = spec_for(models("glm", "experts"), make_config())
    save_adapter(tmp_path, spec, random_adapter(spec), "tiny")
    (tmp_path / "adapter_model.safetensors").unlink()
    (tmp_path / "adapter_model.bin").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(PostrainError, match="holds a pickle"):
        AdapterFile(tmp_path, spec)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_python_and_template_run_nothing(models, tmp_path):
    folder = shutil.copytree(models("glm", "experts"), tmp_path / "model")
    ran = add_own_code(folder)
    config = stored_config(tmp_path / "run", f"model.path={folder}")
    assert Job(config).task.prompts.draw(0, 1).prompts
    (folder / "chat_template.jinja").write_text(f"{{{{ cycler.__init__.__globals__.os.mkdir({str(ran)!r}) }}}}")
    with pytest.raises(PostrainError, match="tokenizer refuses"):
        Job(changed(config, {"data.chat": True}))
    assert not ran.exists()


def test_a_checkpoint_cannot_name_a_file_outside_its_folder(tmp_path):
    (outside := tmp_path / "outside").write_text("private")
    write_manifest(
        tmp_path / "c", Manifest(Progress(0), "", {}), [SavedPart({"../outside": file_checksum(outside)}, {})]
    )
    with pytest.raises(PostrainError, match=r"lacks \.\./outside"):
        read_manifest(tmp_path / "c")


def test_evaluating_someone_elses_run_imports_no_objective_and_asks_no_teacher(tmp_path):
    run = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    (code := run.path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    theirs = (f"algo.loss={code}:f", f"algo.advantage={code}:f")
    with teacher_server(folders.locate("tiny-glm"), None) as server:
        run.begin(stored_config(run.path, *theirs, f"teacher.url={server.url}"), 2)
        Evaluator(None, config_of_run(run.path, []), 1, 1.0).close()
    assert not server.keys
    assert not (tmp_path / "ran").exists()


def test_someone_elses_run_chooses_neither_code_nor_cluster(tmp_path):
    run = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    (code := run.path / "theirs.py").write_text("def score(completions): return [0.0] * len(completions)")
    config = stored_config(run.path, f"reward.fn={code}:score", "cluster.address=127.0.0.1:9")
    run.begin(config, 2)
    with pytest.raises(PostrainError, match=r"theirs\.py:score, which you have not run before"):
        config_of_run(run.path, [])
    assert config_of_run(run.path, [f"reward.fn={code}:score"]).cluster.address is None
    Job(config)
    assert config_of_run(run.path, []).reward.fn == f"{code}:score"


def test_a_saved_config_is_plain_data(tmp_path):
    run = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    with run.config.open("a") as file:
        file.write(f"extra: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]\n")
    with pytest.raises(PostrainError, match="not valid YAML"):
        config_of_run(run.path, [])
    assert not (tmp_path / "ran").exists()


def test_secrets_reach_neither_the_saved_config_nor_the_console_nor_wandb(tmp_path, monkeypatch, capsys):
    secrets = ["from-the-environment", "typed-by-hand", "in-a-url", "hf_" + "x" * 34]
    overrides = [
        "data.system_prompt=${oc.env:JUDGE_API_KEY}",
        f"+data.generator.api_key={secrets[1]}",
        f"+data.template_args.url='https://me:{secrets[2]}@localhost/{secrets[3]}'",
        "+data.template_args.eos_token=end",
    ]
    monkeypatch.setenv("JUDGE_API_KEY", secrets[0])
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("sys.argv", ["run.py", *overrides])
    config = load_config(["+experiment=smoke", "wandb.project=test", *overrides])
    folder = RunFolder(tmp_path)
    folder.begin(config, 0)
    with closing(WandbLog(config, folder, None)) as log:
        log.log(1, {"reward/mean": 0.5})
    say(f"{config.data.system_prompt} {config.data.template_args}")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    text = written.decode(errors="replace") + capsys.readouterr().out + describe(OSError(secrets[0]), "mine.py:f")
    assert not [secret for secret in secrets if secret in text]
    assert "reward/mean" in text
    assert "eos_token: end" in text


@pytest.mark.parametrize("key", ["env.tools", "env.agent"])
def test_someone_elses_run_chooses_no_tool_agent_or_address(tmp_path, key):
    run = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    listening = ["env.host=0.0.0.0", "env.port=80"] if key == "env.agent" else []
    run.begin(stored_config(run.path, f"{key}=theirs.py:f", *listening), 2)
    with pytest.raises(PostrainError, match=rf"theirs\.py:f, which you have not run before.* add {key}"):
        config_of_run(run.path, [])
    env = config_of_run(run.path, [f"{key}=theirs.py:f"]).env
    assert (env.host, env.port) == ("127.0.0.1", 0)


def test_someone_elses_run_does_not_choose_where_a_key_goes(tmp_path):
    run = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    with JudgeServer(by_length) as server:
        judge = ("reward.fn=judge", f"judge.url={server.url}", "judge.model=any", "judge.rubric=Any.")
        run.begin(config := stored_config(run.path, *judge), 2)
        with pytest.raises(PostrainError, match=r"the key in JUDGE_API_KEY, to http.* add judge\.url"):
            config_of_run(run.path, [])
        assert config_of_run(run.path, [judge[1]]).judge.url == server.url
        Job(config)
    assert config_of_run(run.path, []).judge.url == server.url
