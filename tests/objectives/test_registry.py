"""A new objective is one file in objectives/ and one recipe. `toy/` has such a pair, which no other file knows of."""

import json
import sys
from pathlib import Path

import pytest
from datasets import Dataset

from chunk_trl import cli, inspect_data, objectives, plan_run, run_recipe
from chunk_trl.api import recipe
from chunk_trl.artifacts.objections import objections_to
from chunk_trl.hub.card import _results
from tests.recipes.inputs import SUMS
from tests.tiny import save_tiny

TOY = Path(__file__).with_name("toy")
ROWS = Dataset.from_list([{"cue": question, "recall": answer} for question, answer in SUMS])


@pytest.mark.parametrize("name", objectives.names())
def test_each_objective_has_a_recipe_that_builds_its_trainer(name):
    objective, script = objectives.get(name), (recipe.RECIPES / f"{name}.py").read_text()
    assert f"{objective.trainer.__name__}(" in script and objective.config.__name__ in script
    assert bool(objective.prepare) != bool(objective.task)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(TOY / "objectives")])
    monkeypatch.setattr(recipe, "RECIPES", TOY / "recipes")
    paths = dict(model_name_or_path=save_tiny(tmp_path / "base", num_hidden_layers=1), output_dir=tmp_path / "out")
    yield paths | dict(dataset_name=ROWS.take(16), eval_dataset_name=ROWS.skip(16), use_cpu=True, max_steps=4)
    sys.modules.pop("chunk_trl.objectives.recall", None)


def test_a_new_objective_is_a_command_with_help(flags, capsys):
    assert cli.main(["--help"]) == 0
    with pytest.raises(SystemExit):
        cli.main(["recall", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "recall Learn questions and answers by heart" in printed
    assert "--least_accuracy SHARE The held-out accuracy below" in printed


def test_inspect_and_plan_take_it_as_their_task(flags):
    assert inspect_data(task="recall", **flags).rows_kept == 16
    as_sft = flags | {"column_map": ["cue=question", "recall=answer"]}
    plans = plan_run(task="recall", **flags), plan_run(**as_sft)
    assert plans[0].fits and plans[0].step_seconds_estimate > plans[1].step_seconds_estimate


def test_its_run_has_its_rate_and_is_judged_and_kept_back_by_its_own_figure(flags, capsys, monkeypatch):
    run = run_recipe("recall", **flags, least_accuracy=1.0, early_stopping_patience=9)
    before, after = (run.report[f"eval_mean_token_accuracy_{when}"] for when in ("before", "after"))
    assert after > before and run.report["verdict_reason"] == f"Held-out accuracy is {after:.0%}."
    assert f"held-out   mean_token_accuracy {before:.4f} before, {after:.4f} after; loss 5" in capsys.readouterr().out
    assert _results(run.report)["held-out mean_token_accuracy"] == after
    assert json.loads((run.output_dir / "trainer_state.json").read_text())["best_metric"] == after
    checkpoint = next(run.output_dir.glob("checkpoint-*"))  # as a run that was stopped would have left it
    for path in (checkpoint / "objections.json", run.output_dir / ".run.json"):
        path.rename(path.with_suffix(".away"))
    scores = [{"step": step, "eval_loss": 9 - step, "eval_mean_token_accuracy": 1 - step} for step in (0, 1)]
    (checkpoint / "trainer_state.json").write_text(json.dumps({"log_history": scores}))
    assert "(mean_token_accuracy 1 before, 0 after)" in objections_to(checkpoint)[0]
    assert objections_to(run.output_dir) == ["it recalls too little"]
    assert json.loads((run.output_dir / "fingerprint.json").read_text())["run"]["settings"]["objective"] == "recall"

    monkeypatch.undo()
    sft = run_recipe(
        "sft", **flags | {"output_dir": run.output_dir / "sft"}, column_map=["cue=question", "recall=answer"]
    )
    assert run.report["settings"]["learning_rate"] == pytest.approx(3 * sft.report["settings"]["learning_rate"], 0.05)
