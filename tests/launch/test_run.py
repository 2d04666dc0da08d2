from dataclasses import FrozenInstanceError

import pytest

from chunk_trl import ChunkSFTConfig
from chunk_trl.data import prepare_sft
from chunk_trl.launch import run
from chunk_trl.launch.flags import parse_flags
from chunk_trl.launch.tokenizer import load_tokenizer


def test_the_plan_is_returned_and_only_the_trainers_arguments_take_its_choices(job):
    flags = parse_flags(ChunkSFTConfig, job.argv())
    before = repr((flags.model, flags.data, flags.given))
    data = prepare_sft(flags.data, load_tokenizer(flags))
    assert flags.training.chunk_num == "auto"
    plan = run.Run(flags).plan(data.train, data.eval)
    assert flags.training.chunk_num == plan.chunk_num == 1
    assert repr((flags.model, flags.data, flags.given)) == before
    with pytest.raises(FrozenInstanceError):
        plan.chunk_num = 2


def test_a_bug_of_ours_is_not_called_bad_input(job, monkeypatch):
    monkeypatch.setattr(run, "adjust_trainer", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        job.run()


@pytest.mark.parametrize("stage", ["", "--do_train false"])
def test_a_librarys_refusal_is_bad_input(job, capsys, stage):
    clash = """--activation_checkpointing_kwargs '{"selective": true, "use_reentrant": true}'"""
    assert job.run(f"{clash} {stage}") == 2
    assert "Error: the run cannot start: " in capsys.readouterr().err


def test_a_redirected_run_holds_no_progress_bars(job, capsys):
    assert job.run() == 0
    text = "".join(capsys.readouterr())
    assert "step 4/4" in text and "\r" not in text and "%|" not in text
