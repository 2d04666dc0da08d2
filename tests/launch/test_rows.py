"""With `--max_length` unset, a recipe keeps its rows whole."""

import json
from datetime import datetime

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers.utils import chat_template_utils

from chunk_trl import cli
from chunk_trl.data.layouts import samples
from chunk_trl.data.row_limit import BEYOND_THE_PLAN, OUTLIER, RowLimit
from chunk_trl.trainers.checkpoints.crash_safety import CrashSafety
from tests.data.small import with_template
from tests.launch.runs import write_rows
from tests.tiny import save_tiny


def of_lengths(*lengths):
    """With the byte tokenizer, a row has a token for each character, and its stop token."""
    return [{"prompt": f"{at:03}", "completion": "c" * (length - 4)} for at, length in enumerate(lengths)]


@pytest.fixture
def roomy(job):
    save_tiny(job.model, max_position_embeddings=4096)
    return job


def inspect(job, capsys, rows, *flags, status=0):
    capsys.readouterr()
    words = ["--model_name_or_path", job.model, "--dataset_name", write_rows(job.folder / "a.jsonl", rows)]
    assert cli.main(["inspect", *words, "--json", *flags]) == status
    said = capsys.readouterr()
    return said.err if status else json.loads(said.out)


def test_a_long_answer_keeps_its_stop_token_and_rows_that_are_too_long_are_counted(roomy, capsys):
    report = inspect(roomy, capsys, of_lengths(1500, *[20] * 20, 4000, 5000))
    assert (report["max_length"], report["truncated"], report["examples"][0]["labels"][-1]) == (1500, 0, 2)
    assert report["dropped"] == {"too long for the model": 1, OUTLIER: 1} and "line 22" in str(report["warnings"])
    assert (report["rows_read"], report["train_rows"], report["tokens"]) == (23, 21, 1900)
    assert report["sources"][0]["left_out"] == 2


def test_a_given_length_cuts(roomy, capsys):
    report = inspect(roomy, capsys, of_lengths(1500, 20), "--max_length", "1024")
    assert (report["truncated"], report["dropped"]) == (1, {})


def test_a_pair_is_kept_whole(roomy, capsys):
    report = inspect(roomy, capsys, [{"prompt": "p", "chosen": "c" * 1500, "rejected": "r"}], "--task", "dpo")
    assert (report["max_length"], report["examples"][0]["chosen_ids"][-1]) == (1502, 2)


def test_data_that_is_mostly_too_long_for_the_model_is_refused(job, capsys):
    assert "512 tokens. Give --max_length" in inspect(job, capsys, of_lengths(600, 600, 20), status=2)


@pytest.mark.parametrize(("room", "limit"), [(9000, 3000), (2600, 2500), (1500, 3000)])
def test_memory_takes_the_longest_rows_but_never_half_of_them(room, limit):
    lengths = np.arange(1000, 3001, 100)
    chosen, beyond = RowLimit(fits=lambda rows, length: length <= room).choose(lengths, 0 * lengths, lambda _: None)
    assert chosen == limit and (beyond[BEYOND_THE_PLAN] == (lengths > limit)).all()


def test_a_source_of_long_rows_is_no_outlier_in_a_mixture():
    lengths = np.array([50] * 1000 + [5000] * 5)
    assert RowLimit().choose(lengths, lengths > 50, lambda _: None)[0] == 5000


def test_the_plan_fits_a_card_by_leaving_out_the_rows_that_do_not(roomy, capsys):
    data = write_rows(roomy.folder / "a.jsonl", of_lengths(*[1000] * 7, *[4000] * 3))
    words = ["plan", "--model_name_or_path", roomy.model, "--dataset_name", data, "--json", "--gpu_memory", "2150MiB"]
    words += ["--attn_implementation", "eager"]
    assert cli.main([*words, "--max_length", "4000"]) == 1
    assert cli.main(words) == 0 and f"3 rows dropped: {BEYOND_THE_PLAN}" in capsys.readouterr().err


@pytest.mark.parametrize("first_start", ["", "--max_length 512"])
def test_a_resume_keeps_the_length_of_its_first_start(roomy, first_start):
    write_rows(roomy.folder / "train.jsonl", of_lengths(1100, *[20] * 9, 4000))
    flags, other = "--max_steps 3 --per_device_train_batch_size 4 --save_steps 1", roomy.folder / "resumed"
    assert roomy.run(f"{flags} {first_start}") == 0
    assert roomy.report["settings"]["max_length"] == (512 if first_start else 1100)
    assert roomy.run(f"{flags} --output_dir {other} --resume_from_checkpoint {roomy.out / 'checkpoint-1'}") == 0
    whole, resumed = (load_file(folder / "model.safetensors") for folder in (roomy.out, other))
    assert all(whole[name].equal(resumed[name]) for name in whole)


def test_a_run_whose_template_prints_the_date_resumes_on_the_next_day_to_the_bit(job, monkeypatch):
    def on(day):
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(2027, 3, day)}))

    (template := job.folder / "dated.jinja").write_text(with_template("llama3_2").chat_template)
    flags, other = f"--chat_template_path {template} --max_steps 2 --save_steps 1", job.folder / "resumed"
    on(1)
    assert job.run(flags) == 0
    on(2)
    assert job.run(f"{flags} --output_dir {other} --resume_from_checkpoint {job.out / 'checkpoint-1'}") == 0
    whole, resumed = (load_file(folder / "model.safetensors") for folder in (job.out, other))
    assert all(whole[name].equal(resumed[name]) for name in whole)


def test_only_a_checkpoint_of_an_earlier_release_goes_on_with_files_that_are_now_read_otherwise(job, monkeypatch):
    rows = [*of_lengths(*[20] * 8), {"prompt": None, "completion": "c"}]
    write_rows(job.folder / "train.jsonl", rows)
    for release, status in (("this", 2), ("earlier", 0)):
        flags = f"--output_dir {job.folder / release} --save_steps 2"
        with monkeypatch.context() as then:
            then.setattr(samples, "_raw", samples.Raw)  # which keeps the row without a prompt
            if release == "earlier":
                then.setattr(CrashSafety, "_settings_to_keep", lambda _: {})
            assert job.run(flags) == 0
        flags += f" --resume_from_checkpoint {job.folder / release / 'checkpoint-2'}"
        write_rows(job.folder / "train.jsonl", rows[1:])
        assert job.run(flags) == 2
        write_rows(job.folder / "train.jsonl", rows)
        assert job.run(flags) == status
