import json
import shutil

import pytest
from filelock import FileLock

from chunk_trl import ChunkSFTTrainer
from tests.launch.runs import Job
from tests.tiny import save_tiny

SAVING = "--max_steps 6 --save_steps 2 --chunk_num 2 --chunk_update_interval 3 --lr_scheduler_type constant"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken"))
    assert job.run(SAVING) == 0
    return job


@pytest.fixture
def done(unbroken, tmp_path):
    """A finished run with checkpoints 2, 4 and 6, in a folder that the test may change."""
    copy = Job.__new__(Job)
    vars(copy).update(vars(unbroken), out=shutil.copytree(unbroken.out, tmp_path / "out"))
    return copy


def crash(job, *lost):
    """Leave the folder as a run that was killed would."""
    for name in ("model.safetensors", "report.json", "trainer_state.json"):
        (job.out / name).unlink()
    for name in lost:
        shutil.rmtree(job.out / name)


def test_a_folder_with_a_run_is_refused_and_left_as_it_was(done, capsys):
    before = done.files()
    assert done.run(SAVING) == 2
    assert "--overwrite_output_dir" in capsys.readouterr().err
    assert done.files() == before


def test_a_readme_of_the_users_is_never_replaced_unasked(job):
    job.out.mkdir()
    (job.out / "README.md").write_text("mine")
    assert job.run() == job.run("--resume_from_checkpoint auto") == 2
    assert job.files() == {"README.md": b"mine"}


def test_a_log_file_neither_blocks_a_run_nor_is_lost(job):
    job.out.mkdir()
    (job.out / "train.log").write_text("mine")
    assert job.run() == job.run("--overwrite_output_dir") == 0
    assert job.files()["train.log"] == b"mine"


def test_overwriting_leaves_nothing_of_the_old_run(done):
    (done.out / "check.json").write_text("{}")
    assert done.run("--overwrite_output_dir --peft_type lora --save_strategy no") == 0
    names = {path.name for path in done.out.iterdir()}
    assert "adapter_model.safetensors" in names
    assert not names & {"model.safetensors", "config.json", "check.json", "checkpoint-2", "checkpoint-6", ".saving"}


def test_overwriting_with_bad_input_loses_nothing(done):
    before = done.files()
    assert done.run("--overwrite_output_dir --peft_type lora --lora_target_modules nowhere") == 2
    assert done.files() == before


def test_a_full_disk_while_saving_keeps_the_old_model(done, monkeypatch, capsys):
    def fill_the_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    before = done.files()["model.safetensors"]
    monkeypatch.setattr("chunk_trl.launch.run.write_report", fill_the_disk)
    assert done.run("--overwrite_output_dir --save_strategy no") == 1
    assert "the disk is full" in capsys.readouterr().err
    assert done.files()["model.safetensors"] == before
    assert not (done.out / ".saving").exists()


def test_the_starting_model_is_never_the_output(job, capsys):
    assert job.run(f"--output_dir {job.model} --overwrite_output_dir") == 2
    assert "holds the model that this run starts from" in capsys.readouterr().err


def test_a_file_is_not_an_output_folder(job, capsys):
    assert job.run(f"--output_dir {job.train}/out") == 2
    assert "is a file" in capsys.readouterr().err


def test_a_folder_that_a_running_recipe_holds_is_refused(job, capsys):
    job.out.mkdir()
    with FileLock(job.out / ".run.lock"):
        assert job.run("--overwrite_output_dir") == 2
    assert "in use by a running recipe" in capsys.readouterr().err


@pytest.mark.parametrize("damaged", ["trainer_state.json", "model.safetensors", "optimizer.pt"])
def test_auto_resumes_from_the_newest_whole_checkpoint_to_the_same_weights(done, unbroken, capsys, damaged):
    crash(done, "checkpoint-6")
    path = done.out / "checkpoint-4" / damaged
    path.write_bytes(path.read_bytes()[:200])
    assert done.run(f"{SAVING} --resume_from_checkpoint auto") == 0
    printed = capsys.readouterr().out
    assert "checkpoint-4 is skipped" in printed and "resuming after step 2" in printed
    assert done.files()["model.safetensors"] == unbroken.files()["model.safetensors"]
    for key in ("eval_loss_before", "eval_loss_after", "steps", "coverage", "verdict_figures"):
        assert done.report[key] == pytest.approx(unbroken.report[key])


def test_resuming_after_the_last_step_takes_no_step_more(done, unbroken):
    crash(done)
    assert done.run(f"{SAVING} --resume_from_checkpoint auto") == 0
    assert done.files()["model.safetensors"] == unbroken.files()["model.safetensors"]
    assert (done.report["steps"], done.report["coverage"]) == (6, 1)


def test_a_checkpoint_resumes_into_a_new_folder(unbroken, job):
    assert job.run(f"{SAVING} --resume_from_checkpoint {unbroken.out / 'checkpoint-4'}") == 0
    assert job.files()["model.safetensors"] == unbroken.files()["model.safetensors"]


def test_a_resumed_run_has_the_fingerprint_of_an_unbroken_one(unbroken, job):
    assert job.run(f"{SAVING} --resume_from_checkpoint {unbroken.out / 'checkpoint-4'}") == 0
    resumed, whole = (json.loads(run.files()["fingerprint.json"])["live"] for run in (job, unbroken))
    assert resumed == whole


def test_auto_starts_afresh_without_a_checkpoint(job, capsys):
    assert job.run("--resume_from_checkpoint auto") == 0
    assert "starts afresh" in capsys.readouterr().out
    assert job.report["steps"] == 4


def test_auto_leaves_a_finished_run_alone(done, monkeypatch):
    before = done.files()
    monkeypatch.setattr(ChunkSFTTrainer, "train", None)
    assert done.run(f"{SAVING} --resume_from_checkpoint auto") == 0
    assert done.files() == before


def test_auto_does_not_replace_a_finished_model_that_it_cannot_resume(done, capsys):
    for step in (2, 4, 6):
        shutil.rmtree(done.out / f"checkpoint-{step}")
    assert done.run("--resume_from_checkpoint auto") == 2
    assert "no whole checkpoint" in capsys.readouterr().err


def test_auto_does_not_resume_a_run_on_other_data(done, capsys):
    assert done.run(f"{SAVING} --resume_from_checkpoint auto --dataset_name {done.held_out}") == 2
    assert f"its dataset_name was {done.train}" in capsys.readouterr().err


def test_a_checkpoint_of_another_model_or_method_is_refused(unbroken, job, capsys):
    resume = f"--resume_from_checkpoint {unbroken.out / 'checkpoint-2'}"
    assert job.run(f"{resume} --peft_type lora") == 2
    assert "holds a whole model, but this run trains an adapter" in capsys.readouterr().err
    save_tiny(job.model, "gpt2")
    assert job.run(resume) == 2
    assert "has model_type llama, but this run has gpt2" in capsys.readouterr().err


def test_a_missing_checkpoint_is_named(job, capsys):
    assert job.run("--resume_from_checkpoint nowhere") == 2
    assert "--resume_from_checkpoint nowhere: there is no such folder" in capsys.readouterr().err


def test_auto_keeps_weights_only_checkpoints_though_it_cannot_resume_them(job, capsys):
    flags = "--save_steps 2 --save_only_model --resume_from_checkpoint auto"
    assert job.run(flags) == 0
    crash(job)
    assert job.run(flags) == 2
    assert "no whole checkpoint" in capsys.readouterr().err
    assert "checkpoint-2/model.safetensors" in job.files()
