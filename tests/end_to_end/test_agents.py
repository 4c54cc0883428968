"""An agent that extends, rewrites and branches its history, on the real engines. Then its run is evaluated."""

import json
import re
import shutil
from collections import defaultdict
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.judge_server import JudgeServer, by_length
from postrain.adapter.peft import save_adapter
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.evaluation import compare, config_of_run
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.session import Session
from tests.support.commands import NO_CHECKS, checkpoint_tensors, command, lines
from tests.support.models import random_adapter, spec_for
from tests.support.reference import per_expert_names, reference_for

AGENT = """
import asyncio, itertools, os, signal
episodes = itertools.count(1)

async def ask(client, messages):
    return (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message

async def agent(client, row):
    if str(next(episodes)) == os.environ.get("KILL_AT_EPISODE"):
        os.kill(os.getpid(), signal.SIGKILL)
    start = [{"role": "user", "content": row["prompt"]}]
    first = await ask(client, start)
    after = lambda text: [*start, first, {"role": "tool", "content": text, "tool_call_id": "a"}]
    if row["kind"] == "extend":
        last = await ask(client, after("1"))
    elif row["kind"] == "rewrite":
        last = await ask(client, [{"role": "user", "content": "Sum: " + first.content}])
    else:
        last, _ = await asyncio.gather(ask(client, after("1")), ask(client, after("2")))
    return sum(map(ord, first.content + last.content)) % 7
"""
KINDS = {"extend": 1, "rewrite": 2, "branch": 2}  # with the sequences that each gives
SETTINGS = """
reward.fn=judge judge.model=any judge.rubric=Long.
rollout.prompts_per_step=3 rollout.group_size=4 rollout.max_prompt_tokens=48 rollout.max_tokens=4
algo.routing_replay=true optim.max_grad_norm=inf guard.window=100
run.steps=6 eval.size=9 eval.every=1 checkpoint.every=1 checkpoint.keep=1 checkpoint.best=eval/far/reward
"""
KEY = "a-key-for-the-judge"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    (root / "agent.py").write_text(AGENT)
    for name, count in (("train", 1), ("near", 2), ("far", 1)):
        rows = [
            {"prompt": f"{name[0]}{kind[0]}{i}=", "kind": kind, "answer": i} for kind in KINDS for i in range(count)
        ]
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with JudgeServer(by_length) as judge, Session() as session, pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGE_API_KEY", KEY)
        overrides = [
            "+experiment=smoke",
            f"run.dir={root}/run",
            f"env.agent={root}/agent.py:agent",
            f"data.train={root}/train.jsonl",
            f"data.eval=[{root}/near.jsonl,{root}/far.jsonl]",
            f"lora.init_from={root}/start",
            f"judge.url={judge.url}",
            *SETTINGS.split(),
            *NO_CHECKS,
        ]
        config = load_config(overrides)
        spec = spec_for(folders.locate("tiny-glm"), config)
        save_adapter(root / "start", spec, random_adapter(spec), "tiny-glm")
        yield SimpleNamespace(
            root=root, run=root / "run", overrides=overrides, config=config, spec=spec, session=session
        )


@pytest.fixture(scope="module")
def resumed(job):
    """The run, killed in its third step, under strace where there is one, and then resumed."""
    job.trace = job.root / "trace"
    strace = ("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", job.trace)
    killed = {"KILL_AT_EPISODE": 9 + 2 * (12 + 9) + 6, "prefix": strace if shutil.which("strace") else ()}
    job.output = command("postrain.run", *job.overrides, cwd=job.root, fails=True, **killed)
    assert [line["step"] for line in lines(job.run / "metrics.jsonl")] == [0, 1, 2]
    assert list(job.run.glob("checkpoints/step_*"))
    job.session.train(job.config)
    return job.run


def sequences_of(sample):
    return sample.get("sequences", [sample])


def logprobs_of(sequence, adapter):
    """Returns transformers' logprobs of a sequence's sampled tokens, with their graph."""
    pair = sequence["prompt_ids"], sequence["completion_ids"]
    (logits,) = reference_for(folders.locate("tiny-glm")).logits([pair], adapter, 2.0)
    mask = torch.tensor(sequence["mask"]).bool()
    labels = sequence.get("sampled_ids", torch.tensor(pair[1])[mask])
    return logits[mask].log_softmax(-1)[range(int(mask.sum())), labels]


def test_a_killed_run_resumes_and_both_engines_agree_at_every_step(resumed):
    _, *steps = lines(resumed / "metrics.jsonl")
    assert [line["updates"] for line in steps] == list(range(1, 7))
    assert {line["reward/failed"] for line in steps} == {0}
    assert max(line["mismatch/abs"] for line in steps) < 1e-4
    assert [line["length/sequences"] for line in steps] == pytest.approx([fmean(KINDS.values())] * 6)


def test_it_reaches_and_listens_on_loopback_only_and_writes_no_key(job, resumed):
    written = b"".join(path.read_bytes() for path in resumed.rglob("*") if path.is_file())
    assert KEY not in job.output + written.decode(errors="replace")
    if not job.trace.exists():
        pytest.skip("needs strace")
    connects = [line for line in job.trace.read_text().splitlines() if "connect(" in line]
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', "\n".join(connects)))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_gradient_is_that_of_the_sampled_tokens_alone_with_each_episode_counted_once(job, resumed):
    one_step = {"run.dir": str(job.root / "once"), "run.steps": 1, "algo.normalize": "sequences"}
    job.session.train(changed(job.config, one_step))
    samples = lines(job.root / "once/samples/step_000001.jsonl")
    assert [len(sequences_of(each)) for each in samples] == [list(KINDS.values())[each["row"]] for each in samples]
    groups = defaultdict(list)
    for sample in samples:
        groups[sample["group"]].append(sample["reward"])

    adapter = {
        name: value.requires_grad_() for name, value in load_file(job.root / "start/adapter_model.safetensors").items()
    }
    for sample in samples:
        rewards = groups[sample["group"]]
        advantage = (sample["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-4)
        assert sample["advantage"] == pytest.approx(advantage)
        logprobs = torch.cat([logprobs_of(each, adapter) for each in sequences_of(sample)])
        recorded = [value for each in sequences_of(sample) for value in each["logprobs"]]
        torch.testing.assert_close(torch.tensor(recorded), logprobs.detach(), atol=1e-4, rtol=0)
        (-advantage * logprobs.mean() / len(samples)).backward()
    moments = {
        name.removeprefix("exp_avg/"): value
        for name, value in checkpoint_tensors(job.root / "once", 1).items()
        if name.startswith("exp_avg/")
    }
    for name, moment in per_expert_names(job.spec, moments).items():
        wanted = adapter[name].grad
        torch.testing.assert_close(moment / 0.1, wanted, atol=1e-4 * float(wanted.abs().max()) + 1e-7, rtol=0)


def test_each_set_has_its_metrics_and_its_samples_say_where_they_are_from(job, resumed):
    for line in lines(resumed / "metrics.jsonl"):
        samples = lines(resumed / f"eval/step_{line['step']:06d}.jsonl")
        for name, size in (("near", 6), ("far", 3)):
            own = [sample for sample in samples if sample["set"] == name]
            assert line[f"eval/{name}/reward"] == pytest.approx(fmean(sample["reward"] for sample in own))
            assert line[f"eval/{name}/reward_low"] <= line[f"eval/{name}/reward"] <= line[f"eval/{name}/reward_high"]
            assert line[f"eval/{name}/prompts"] == len(own) == size
    for sample in samples:
        row = lines(job.root / sample["source"])[sample["row"]]
        assert (sample["prompt"], sample["answer"]) == (row["prompt"], row["answer"])
        assert sample["info"] == {"judge/reason": "By its length."}
        assert sample["reward"] == sample["rewards"]["agent"] + len(sample["messages"][-1]["content"]) % 11 / 10


def test_the_best_checkpoint_outlasts_a_kill(resumed):
    best = max(lines(resumed / "metrics.jsonl")[1:], key=lambda line: line["eval/far/reward"])["step"]
    assert (resumed / "best").resolve() == resumed / f"checkpoints/step_{best:06d}"
    assert config_of_run(resumed / "best", []).lora.init_from == str(resumed / f"checkpoints/step_{best:06d}")


def test_the_best_step_is_saved_though_no_save_is_due_and_pruning_spares_it(job, resumed):
    """The smallest number of updates is that of the first step."""
    settings = {"run.dir": str(run := job.root / "first"), "run.steps": 5, "eval.size": 0, "checkpoint.every": 2}
    job.session.train(changed(job.config, settings | {"checkpoint.best": "updates", "checkpoint.best_is": "min"}))
    assert (run / "best/checkpoint.json").resolve(strict=True).parent.name == "step_000001"
    assert not (run / "checkpoints/step_000002").exists()


def test_a_comparison_on_loaded_engines_finds_no_change_in_the_same_adapter(job, resumed):
    config = config_of_run(resumed, ["eval.temperature=0"])
    result = compare(job.session, config, resumed / "adapter", 1, 1.0)
    assert (result["difference"]["value"], result["changed"]) == (0, [])


def test_evaluate_starts_no_trainer_and_compares_with_the_base_on_the_same_prompts(job, resumed):
    arguments = (
        "evaluate",
        resumed,
        "--against",
        "base",
        "--samples",
        2,
        "--json",
        "checks.serving=true",
        "checks.audit=true",
    )
    shutil.rmtree(resumed / "evaluate", ignore_errors=True)
    output = command("postrain", *arguments, cwd=job.root)
    result = json.loads(output[output.index("{\n") :])
    assert [log.name for log in (resumed / "evaluate/logs").iterdir()] == ["rollout-0-0.log"]
    means = []
    for policy, adapter in (
        (result, load_file(resumed / "adapter/adapter_model.safetensors")),
        (result["against"], {}),
    ):
        samples = lines(resumed / "evaluate" / policy["sample_file"])
        for sample in samples[::4]:
            torch.testing.assert_close(
                torch.tensor(sample["logprobs"]), logprobs_of(sample, adapter), atol=1e-4, rtol=0
            )
        means.append([fmean(each["reward"] for each in samples if each["group"] == group) for group in range(9)])
        assert {name: each["prompts"] for name, each in policy["sets"].items()} == {"near": 6, "far": 3}
    assert result["difference"]["value"] == pytest.approx(fmean(means[0]) - fmean(means[1]))
    changes = {change["group"]: change["after"] - change["before"] for change in result["changed"]}
    assert changes == pytest.approx(
        {i: own - base for i, (own, base) in enumerate(zip(*means, strict=True)) if own != base}
    )


def test_a_metric_that_the_run_lacks_is_refused_before_the_first_step(job, resumed):
    with pytest.raises(PostrainError, match=r"there is no held-out set neer\. Did you mean near"):
        job.session.train(changed(job.config, {"run.dir": str(job.root / "a"), "checkpoint.best": "eval/neer/reward"}))
    with pytest.raises(PostrainError, match=r"eval/rewrd is not a metric of this run\. Did you mean eval/reward"):
        job.session.train(changed(job.config, {"run.dir": str(job.root / "b"), "checkpoint.best": "eval/rewrd"}))
    assert not (job.root / "b/samples").exists()
