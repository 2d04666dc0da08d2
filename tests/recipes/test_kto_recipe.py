import pytest

from chunk_trl import cli, evaluate_model, inspect_data, plan_run
from chunk_trl.objectives.kto import favours_no_desirable_answer
from tests.launch.runs import write_rows
from tests.tiny import tiny_model


def judged_file(path, numbers):
    rows = [
        {"question": f"{n}+1?", "answer": f"It is {n + 1}." if n % 4 else "Nope", "label": n % 4 > 0} for n in numbers
    ]
    return write_rows(path, rows)


def test_judged_rows_are_weighed_learned_and_pushed(job, hub, capsys):
    job.train, job.held_out = (
        judged_file(job.folder / "a.jsonl", range(16)),
        judged_file(job.folder / "b.jsonl", range(20, 28)),
    )
    flags = "--chunk_num 2 --per_device_train_batch_size 4 --push_to_hub --hub_model_id tester/tuned"
    assert cli.main(["kto", *job.argv(flags)]) == 0
    report, printed = job.report, capsys.readouterr().out
    assert "desirable 0.667, undesirable 2." in printed and "reward     accuracy 1.000" in printed
    assert report["eval_loss_before"] == pytest.approx(0.5, abs=1e-5) and report["eval_loss_after"] < 0.49
    assert favours_no_desirable_answer(report) == []
    assert "gained no more" in favours_no_desirable_answer({"metrics": {"reward_margin": -0.1}})[0]
    pushed = set(hub.repos["tester/tuned"].files)
    assert "model.safetensors" in pushed and not [name for name in pushed if "ref" in name]


def test_eval_sets_desirable_answers_against_undesirable_ones_as_the_run_did(job):
    job.train = judged_file(job.folder / "a.jsonl", range(8))
    rows = [{"prompt": f"{n // 2}?", "completion": f"It is {n}.", "label": n % 3 % 2} for n in range(30, 42)]
    job.held_out = write_rows(job.folder / "b.jsonl", rows)
    assert cli.main(["kto", *job.argv("--chunk_num 1 --max_steps 2 --per_device_train_batch_size 4")]) == 0
    result = evaluate_model(job.out, dataset_name=job.held_out, max_new_tokens=2)
    assert (result.rows, result.undesirable_rows, result.skipped) == (4, 8, {})
    assert result.reward_accuracy == pytest.approx(job.report["metrics"]["reward_accuracy"])
    assert 0 < result.reward_accuracy < 1
    chats = write_rows(job.folder / "c.jsonl", [{"question": "Why?", "answer": "So."}])
    assert evaluate_model(job.out, dataset_name=chats, max_new_tokens=2).rows == 1


def test_inspect_shows_each_verdict(job):
    data = judged_file(job.folder / "a.jsonl", range(2))
    page = inspect_data(task="kto", model_name_or_path=job.model, dataset_name=data).page
    assert "line 1: undesirable" in page and "line 2: desirable" in page and "[[Nope</s>]]" in page


def test_a_plan_splits_a_batch_into_twos_and_no_further():
    sizes = dict(max_length=4096, max_steps=10, host_memory="1.2GiB", activation_checkpointing=False, chunk_num=1)
    config = tiny_model(max_position_embeddings=4096, hidden_size=64).config
    assert plan_run(config, task="kto", **sizes).to_json()["per_device_train_batch_size"] == 2
