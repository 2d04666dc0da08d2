"""A recipe replaces none of its inputs, notices when one has changed, and loses no finished training."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from chunk_trl import ChunkSFTTrainer
from tests.launch.runs import Job, chat, write_rows
from tests.tiny import save_tiny

RUN = "--max_steps 4 --save_steps 1 --chunk_num 2"
AUTO = f"{RUN} --resume_from_checkpoint auto"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_an_answer(path):
    Path(path).write_text(Path(path).read_text().replace("It is 3.", "It is 4."))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished"))
    assert job.run(RUN) == 0
    return job, shutil.copytree(job.folder, tmp_path_factory.mktemp("copy") / "all")


@pytest.fixture
def done(finished):
    """A finished run, whose inputs and output a test may change in place."""
    job, copy = finished
    shutil.rmtree(job.folder)
    shutil.copytree(copy, job.folder)
    return job


def test_an_adapters_base_is_never_the_output(job, capsys):
    assert job.run("--peft_type lora --save_strategy no --max_steps 1") == 0
    before, link = contents(job.model), job.folder / "link"
    link.symlink_to(job.model)
    for output in (job.model, link, f"{job.out}/../model"):
        assert job.run(f"--model_name_or_path {job.out} --output_dir {output} --overwrite_output_dir") == 2
        assert "holds the adapter's base" in capsys.readouterr().err
    assert contents(job.model) == before


def test_no_input_is_among_what_an_overwrite_removes(done, capsys):
    (linked := done.folder / "linked").mkdir()
    for file in done.out.glob("*.*"):
        (linked / file.name).symlink_to(file)
    inner = shutil.copytree(done.model, done.out / "checkpoint-1" / "inner")
    before, rows = contents(done.out), shutil.copy(done.train, done.out / "predictions.jsonl")
    for flag, path in [
        ("model_name_or_path", linked),
        ("model_name_or_path", inner),
        ("dataset_name", rows),
        ("eval_dataset_name", f"{done.out}/pred*.jsonl"),
        ("chat_template_path", done.out / "chat_template.jinja"),
    ]:
        assert done.run(f"--{flag} {path} --overwrite_output_dir") == 2
        assert f"that this run starts from ({path})" in capsys.readouterr().err
    assert contents(done.out).items() >= before.items()


def test_inputs_that_a_run_does_not_touch_may_lie_in_its_folder(job):
    assert job.run(f"--output_dir {job.folder} --save_strategy no --max_steps 1") == 0


@pytest.mark.parametrize("checkpoints", [True, False])
def test_data_edited_after_a_finished_run_is_not_called_done(done, capsys, checkpoints):
    edit_an_answer(done.train)
    for checkpoint in () if checkpoints else list(done.out.glob("checkpoint-*")):
        shutil.rmtree(checkpoint)
    before = done.files()
    assert done.run(AUTO) == 2
    printed = "".join(capsys.readouterr())
    assert f"the training data ({done.train}) changed" in printed and "already holds the result" not in printed
    assert done.files() == before


def test_an_unpushed_model_is_not_pushed_for_edited_data(done, capsys, monkeypatch):
    monkeypatch.setattr("chunk_trl.launch.run.check_access", lambda *_, **__: pytest.fail("it goes on to push"))
    edit_an_answer(done.train)
    assert done.run(f"{RUN} --push_to_hub --hub_model_id tester/model") == 2
    assert "the training data" in capsys.readouterr().err


def test_the_same_rows_resume_from_another_file_or_with_other_line_ends(done):
    weights, moved = done.files()["model.safetensors"], shutil.copy(done.train, done.folder / "moved.jsonl")
    shutil.rmtree(done.out / "checkpoint-4")
    assert done.run(f"{AUTO} --dataset_name {moved}") == 0
    moved.write_bytes(moved.read_bytes().replace(b"\n", b"\r\n"))
    assert done.run(f"{AUTO} --dataset_name {moved}") == 0
    assert done.files()["model.safetensors"] == weights


def test_a_base_changed_in_place_is_refused_unless_told_to_go_on(done, capsys):
    save_tiny(done.model, seed=1)
    assert done.run(AUTO) == 2
    assert f"the model ({done.model}) changed" in capsys.readouterr().err
    assert done.run(f"{AUTO} --resume_anyway") == 0


def test_a_streamed_file_that_changed_far_from_its_start_is_refused(job, capsys):
    rows = [chat(f"{number}?", "Yes.") for number in range(100)]
    flags = f"{AUTO} --dataset_streaming --max_steps 2"
    write_rows(Path(job.train), rows)
    assert job.run(flags) == 0
    write_rows(Path(job.train), [*rows[:-1], chat("99?", "No.")])
    assert job.run(f"{flags} --max_steps 3") == 2
    assert f"the training data ({job.train}) changed" in capsys.readouterr().err


def test_a_new_rate_is_used_reported_and_kept_when_the_run_went_back(done, capsys):
    lower = "--learning_rate 1e-3 --max_steps 2"
    assert done.run(f"{RUN} {lower} --resume_from_checkpoint {done.out}/checkpoint-1") == 0
    assert any("learning_rate was 0.01 and is now 0.001" in warning for warning in done.report["warnings"])
    capsys.readouterr()
    assert done.run(f"{AUTO} {lower} --max_steps 3") == 0
    assert "resuming after step 2" in capsys.readouterr().out
    history = json.loads((done.out / "trainer_state.json").read_text())["log_history"]
    assert [entry["learning_rate"] for entry in history if "loss" in entry] == pytest.approx([1e-2, 5e-4, 1e-3 / 3])


@pytest.mark.parametrize("steps", [4, 8])
def test_a_score_on_new_held_out_data_is_never_set_beside_one_on_the_old(done, steps):
    on_the_old = done.report["eval_loss_before"]
    write_rows(Path(done.held_out), [chat("?", "%&" * 20)])
    assert done.run(f"{AUTO} --max_steps {steps} --eval_steps 1") == 0
    report = done.report
    assert report["eval_loss_before"] not in (None, on_the_old) and report["verdict_figures"]["eval_loss_best"] > 5.4
    assert any("the held-out data differs" in warning for warning in report["warnings"])


def test_a_resume_saves_and_scores_as_its_own_flags_say(done):
    assert done.run(f"{AUTO} --max_steps 8 --save_steps 3 --eval_steps 7") == 0
    log = json.loads((done.out / "trainer_state.json").read_text())["log_history"]
    assert (done.out / "checkpoint-6").is_dir() and [e["step"] for e in log if "eval_loss" in e][-2:] == [7, 8]
    assert next(entry for entry in log if entry["step"] == 5)["learning_rate"] == pytest.approx(5e-3)


def test_a_finished_folder_without_checksums_is_done_with_a_note(done, capsys):
    record = json.loads((done.out / ".run.json").read_text())
    record.pop("inputs", None)
    (done.out / ".run.json").write_text(json.dumps(record))
    assert done.run(AUTO) == 0
    assert "has changed since the run is not known" in capsys.readouterr().out


def test_a_generation_config_that_transformers_would_not_save_costs_no_run(job):
    (Path(job.model) / "generation_config.json").write_text('{"temperature": 0.7, "do_sample": false}')
    assert job.run("--max_steps 1") == 0
    assert any("temperature=0.7" in warning for warning in job.report["warnings"])


@pytest.mark.parametrize("during", ["evaluate", "save_model"])
def test_a_signal_after_the_last_step_waits_for_the_final_save(job, monkeypatch, during):
    def interrupted(trainer, *args, **kwargs):
        if trainer.state.global_step == 2 and not trainer.is_in_train:
            signal.raise_signal(signal.SIGINT)
        return method(trainer, *args, **kwargs)

    method = getattr(ChunkSFTTrainer, during)
    monkeypatch.setattr(ChunkSFTTrainer, during, interrupted)
    assert job.run("--max_steps 2 --save_strategy no --eval_strategy no") == 130
    assert job.report["steps"] == 2 and "model.safetensors" in job.files()
