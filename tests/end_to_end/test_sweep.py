from tests.support.commands import NO_CHECKS, command, lines, smoke


def test_a_sweep_shares_engines_survives_a_failed_arm_and_repairs_it(tmp_path):
    sweep = tmp_path / "sweep"
    grid = ("algo.kl.coef=0,0.02", "algo.entropy.coef=0,0.01")
    arms = [sweep / f"algo.kl.coef={kl},algo.entropy.coef={entropy}" for kl in (0, 0.02) for entropy in (0, 0.01)]
    arms[1].mkdir(parents=True)
    (arms[1] / "config.yaml").write_text("someone: else")
    arguments = (*grid, "run.steps=2", "eval.size=0", "rollout.prompts_per_step=1", "wandb.project=test", *NO_CHECKS)
    output = smoke(sweep, *arguments, options=["-m"], fails=True, WANDB_MODE="offline")
    assert output.count("Loading") == 1
    assert f"These arms failed:\n  {arms[1].name}\n" in output
    last = [lines(arm / "metrics.jsonl")[-1] for arm in (arms[0], arms[2], arms[3])]
    assert [(line["grad_share/kl"] > 0, line["grad_share/entropy"] > 0) for line in last] == [(0, 0), (1, 0), (1, 1)]
    assert list(arms[0].glob("wandb/offline-run-*"))

    (arms[1] / "config.yaml").unlink()
    again = smoke(sweep, *arguments, options=["-m"], WANDB_MODE="offline")
    assert again.count("at step 2 already") == 3
    repaired = lines(arms[1] / "metrics.jsonl")[-1]
    assert (repaired["step"], repaired["grad_share/kl"] > 0, repaired["grad_share/entropy"] > 0) == (2, False, True)
    command("postrain", "report", sweep, cwd=tmp_path)
    assert (sweep / "report.html").read_text().count("<h2><span") == 4
