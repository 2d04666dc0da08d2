"""A poor model is kept back, however its run is resumed and whichever of its folders is pushed."""

import json
import re
import shlex
import shutil

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer, MergeAndPushCallback, cli, merge_adapter, publish
from chunk_trl.artifacts.objections import objections, objections_to
from chunk_trl.errors import RunError
from tests.artifacts.runs import save_base
from tests.launch.runs import Job, chat, write_rows

REPO = "tester/model"
PUSH = f"--push_to_hub --hub_model_id {REPO}"
RESUME = "--resume_from_checkpoint auto --max_steps 10"
WORSE = "worse than its base"
SUMS = [chat(f"{a}+{b}?", f"It is {a + b}.") for a in range(4) for b in range(4)]
UNLIKE = [chat(f"{n}?", "%&#@~^|_ZQXW" * 20) for n in range(5)]


@pytest.fixture
def poor(tmp_path):
    """Its held-out rows have nothing in common with its training rows."""
    job = Job(tmp_path)
    write_rows(tmp_path / "held_out.jsonl", UNLIKE[:4])
    return job


def top_of_card(hub, folder):
    publish(folder, REPO, max_new_tokens=1)
    return hub.repos[REPO].files["README.md"].decode().partition("A fine-tune")[0]


@pytest.mark.parametrize("method", ["--chunk_num 2", "--peft_type lora --learning_rate 0.1"])
def test_a_resume_with_one_more_held_out_row_scores_the_base_again(poor, hub, tmp_path, capsys, method):
    assert poor.run(f"{method} --max_steps 8 {PUSH}") == 1
    write_rows(tmp_path / "held_out.jsonl", UNLIKE)
    capsys.readouterr()
    assert poor.run(f"{method} {RESUME} {PUSH}") == 1 and not hub.repos
    assert WORSE in capsys.readouterr().err.rpartition("Error:")[2]
    resumed = poor.report
    assert poor.run(f"{method} --max_steps 2 --overwrite_output_dir") == 0
    assert resumed["eval_loss_before"] == poor.report["eval_loss_before"]


def test_a_resume_without_held_out_data_stays_worse_than_its_base(poor, hub, capsys):
    assert poor.run("--max_steps 8") == 0
    argv = poor.argv(f"{RESUME} {PUSH} --do_eval false")
    at = argv.index("--eval_dataset_name")
    assert cli.main(["sft", *argv[:at], *argv[at + 2 :]]) == 1 and not hub.repos
    assert f"at step 8 of this run, the model is {WORSE}" in capsys.readouterr().err


def test_a_run_that_recovers_is_pushed_and_its_poor_checkpoint_stays_marked(poor, hub, tmp_path):
    assert poor.run("--max_steps 8") == 0
    write_rows(tmp_path / "held_out.jsonl", [chat(f"4+{b}?", f"It is {4 + b}.") for b in range(3)])
    assert poor.run(f"{RESUME} {PUSH}") == 0
    assert b"Warning" not in hub.repos[REPO].files["README.md"]
    assert objections_to(poor.out / "checkpoint-8") and not objections_to(poor.out / "checkpoint-10")


def test_the_objections_go_with_a_checkpoint_a_merge_and_a_download(poor, hub, tmp_path):
    assert poor.run("--peft_type curlora --learning_rate 0.3 --max_steps 8 --save_steps 4 --eval_strategy no") == 0
    early, last = (shutil.copytree(poor.out / f"checkpoint-{step}", tmp_path / f"copy{step}") for step in (4, 8))
    assert f"at step 8 of this run, the model is {WORSE}" in top_of_card(hub, early)
    as_lora = merge_adapter(last, tmp_path / "lora", as_lora=True).folder
    assert WORSE in top_of_card(hub, merge_adapter(as_lora, tmp_path / "merged").folder)
    (tmp_path / "download").mkdir()
    for name, content in hub.repos.pop(REPO).files.items():
        (tmp_path / "download" / name).write_bytes(content)
    assert WORSE in top_of_card(hub, tmp_path / "download")


def test_a_checkpoint_that_nobody_marked_is_judged_by_its_log_or_by_its_runs_report(poor):
    assert poor.run("--max_steps 8 --save_steps 2 --eval_steps 6") == 0
    for marked in poor.out.rglob("objections.json"):  # as release 0.2.0 left them
        marked.unlink()
    assert WORSE in str(objections_to(poor.out / "checkpoint-2"))
    (poor.out / "report.json").unlink()  # as a run that was killed leaves them
    assert WORSE in str(objections_to(poor.out / "checkpoint-6")) and not objections_to(poor.out / "checkpoint-2")


def test_a_model_whose_base_has_no_score_on_its_held_out_data_is_kept_back():
    assert "could not be compared" in objections({"eval_loss_before": None, "eval_loss_after": 1.0})[0]
    assert not objections({"eval_loss_before": None, "eval_loss_after": None})


def test_a_model_saved_over_a_poor_one_does_not_inherit_its_record(poor, tmp_path):
    assert poor.run("--max_steps 8") == 0
    trainer_for(tmp_path, None, chunks=True).save_model(str(poor.out))
    assert not (poor.out / "report.json").exists() and not (poor.out / "objections.json").exists()


def test_a_card_that_the_user_wrote_into_the_output_folder_outlives_a_resume(poor):
    assert poor.run("--peft_type lora") == 0
    (poor.out / "README.md").write_text("Mine.")
    assert poor.run(f"--peft_type lora {RESUME}") == 0
    assert (poor.out / "README.md").read_text() == "Mine."
    assert poor.run("--overwrite_output_dir") == 0 and not (poor.out / "README.md").exists()


def as_text(chats):
    return Dataset.from_dict({"text": [row["messages"][-1]["content"] for row in chats]})


def trainer_for(tmp_path, held_out, *, chunks=False, peft_config=None, force=False, **settings):
    trainer_class, config_class = (ChunkSFTTrainer, ChunkSFTConfig) if chunks else (SFTTrainer, SFTConfig)
    usual = dict(max_steps=8, learning_rate=1e-2, per_device_train_batch_size=2, use_cpu=True, bf16=False)
    return trainer_class(
        model=save_base(tmp_path / "base"),
        args=config_class(str(tmp_path / "run"), disable_tqdm=True, report_to=[], **usual | settings),
        train_dataset=as_text(SUMS),
        eval_dataset=held_out and as_text(held_out),
        peft_config=peft_config,
        callbacks=[MergeAndPushCallback(REPO, max_new_tokens=1, force=force)],
    )


@pytest.mark.parametrize(
    "held_out, options, said",
    [
        (UNLIKE, {}, WORSE),
        (UNLIKE, {"chunks": True, "chunk_num": 2, "max_steps": 24}, WORSE),
        (SUMS, {"peft_config": LoraConfig(), "learning_rate": 1e-4}, "not learning"),
        (None, {"learning_rate": 1e-6, "max_steps": 12}, "not learning"),
        (None, {"learning_rate": 5.0, "logging_strategy": "no"}, "diverged"),
    ],
)
def test_the_callback_keeps_a_poor_model_back(tmp_path, hub, held_out, options, said):
    with pytest.raises(RunError, match=f"{said}.*nothing was pushed") as raised:
        trainer_for(tmp_path, held_out, **options).train()
    assert not hub.repos and said in str(objections_to(next((tmp_path / "run").glob("checkpoint-*"))))
    command = shlex.split(re.search("`chunk-trl (.*)`", str(raised.value))[1])
    assert cli.main([*command, "--max_new_tokens=1", "--force"]) == 0
    assert said in hub.repos[REPO].files["README.md"].decode().partition("A fine-tune")[0]


@pytest.mark.parametrize("held_out, force", [(SUMS, False), (UNLIKE, True)], ids=["good", "forced"])
def test_the_callback_pushes_a_good_model_and_a_poor_one_only_by_force(tmp_path, hub, held_out, force):
    trainer = trainer_for(tmp_path, held_out, force=force)
    trainer.train()
    assert (WORSE in hub.repos[REPO].files["README.md"].decode()) == force and not trainer.args.eval_on_start


@pytest.mark.parametrize("chunks", [False, True], ids=["stock", "chunks"])
def test_the_callback_keeps_it_back_after_a_resume_on_other_held_out_rows_too(tmp_path, hub, chunks):
    with pytest.raises(RunError, match=WORSE):
        trainer_for(tmp_path, UNLIKE[:4], chunks=chunks).train()
    with pytest.raises(RunError, match=WORSE) as raised:
        trainer_for(tmp_path, UNLIKE, chunks=chunks, max_steps=10).train(resume_from_checkpoint=True)
    assert not hub.repos and ("could not be compared" not in str(raised.value)) == chunks
    assert json.loads((tmp_path / "run/objections.json").read_text())["format_version"] == 1
