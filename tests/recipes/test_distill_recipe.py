import json

import pytest
from transformers import LlamaConfig

from chunk_trl import cli, inspect_data, plan_run
from tests.launch.runs import write_rows
from tests.tiny import save_teacher, save_tiny, tiny_tokenizer

SIZES = "--per_device_train_batch_size 4 --max_completion_length 4"


def distill(job, flags="", teacher=None):
    teacher = teacher or save_teacher(job.folder / "teacher")
    return cli.main(["distill", "--teacher_model_name_or_path", teacher, *job.argv(f"{SIZES} {flags}")])


def test_a_run_is_judged_by_its_held_out_divergence_and_pushed_without_the_teachers_path(job, hub):
    assert distill(job, "--chunk_num 2 --max_steps 8 --push_to_hub --hub_model_id tester/tuned") == 0
    report, pushed = job.report, hub.repos["tester/tuned"].files
    assert report["eval_loss_after"] < 0.9 * report["eval_loss_before"]
    assert report["verdict"] in ("converged", "still improving")
    assert b"on-policy distillation" in pushed["README.md"] and "model.safetensors" in pushed
    assert not [name for name, content in pushed.items() if str(job.folder).encode() in content]
    job.model, job.out = str(job.out), job.folder / "scores"
    assert distill(job, "--do_train false") == 0
    assert json.loads((job.out / "scores.json").read_text())["eval_loss"] == pytest.approx(report["eval_loss_after"])


def test_a_run_that_cannot_work_is_refused_before_the_weights_load(job, capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<other>"])
    stranger, adapter = save_teacher(job.folder / "stranger", tokenizer=tokenizer), job.folder / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    (job.folder / "model" / "model.safetensors").write_bytes(b"")
    for teacher, flags, problem in [
        (stranger, "", "stranger has another vocabulary than the student"),
        (None, "--add_tokens <new>", "is unknown to the teacher and '<new>' to the student"),
        (str(adapter), "", "Run `chunk-trl merge` on it first"),
        (job.model, "", "is the student itself"),
        (str(job.folder / "none"), "", "there is no such folder"),
        (None, f"--output_dir {job.folder / 'teacher'} --overwrite_output_dir", "holds the teacher"),
    ]:
        assert distill(job, flags, teacher) == 2
        assert problem in capsys.readouterr().err
    assert cli.main(["distill", *job.argv()]) == 2
    assert "--teacher_model_name_or_path is missing" in capsys.readouterr().err


def test_prompts_are_kept_within_the_teachers_context(job):
    teacher = save_tiny(job.folder / "short", max_position_embeddings=64)
    rows = write_rows(job.folder / "a.jsonl", [{"question": "Why?"}, {"question": "Why? " * 12}])
    flags = dict(task="distill", model_name_or_path=job.model, dataset_name=rows, max_completion_length=8)
    assert [inspect_data(**flags, teacher_model_name_or_path=each).rows_kept for each in (job.model, teacher)] == [2, 1]


@pytest.mark.slow
def test_a_plan_holds_the_teacher_if_it_fits_and_else_streams_it(tmp_path):
    sizes = dict(num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192)
    LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **sizes).save_pretrained(tmp_path)
    student = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, **sizes)
    flags = dict(task="distill", teacher_model_name_or_path=tmp_path, max_length=256, max_steps=500, chunk_num=64)
    held, streamed = (plan_run(student, gpu_memory=card, **flags) for card in ("24GiB", "12GiB"))
    assert held.fits and streamed.fits and (held.stream_teacher, streamed.stream_teacher) == (False, True)
    assert held.device_parts["teacher"] == pytest.approx(2 * 8.03e9, rel=0.001)
    assert 2 * 128256 * 4096 < streamed.device_parts["teacher"] < 2e9
