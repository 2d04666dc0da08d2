"""The task recipes in two processes."""

import json

import pytest

from chunk_trl import cli
from tests.parallel import scenarios
from tests.parallel.processes import in_two_processes
from tests.tasks import small
from tests.tasks.small import predictions, run_recipe, save_small, write

pytestmark = pytest.mark.slow

# Family, rows, flags that make it learn them by heart, and the metric that shows it.
JOBS = {
    "glue": ("bert", small.reviews(), "--max_steps 45", "accuracy"),
    "ner": ("distilbert", small.sentences(), "--max_steps 30", "f1"),
    "qa": ("distilbert", small.questions(), "--max_steps 60 --max_length 24 --doc_stride 4", "exact_match"),
    "generation": (
        "t5",
        small.descriptions()[:4],
        "--max_steps 75 --max_target_length 6 --learning_rate 3e-2",
        "rougeL",
    ),
    "tasks": ("llama", small.sst2(), "--max_steps 90 --task_name sst2", "accuracy"),
}


def command(folder, recipe):
    family, rows, flags, _ = JOBS[recipe]
    model, data, out = save_small(folder / "model", family), folder / "data", folder / "out"
    write(data / "train.jsonl", rows)
    write(
        data / "dev.jsonl", small.in_capitals(rows[:0:-1])
    )  # an odd number, so the processes cannot share them evenly
    argv = [recipe, "--model_name_or_path", str(model), "--dataset_name", str(data), "--output_dir", str(out)]
    quiet = "--use_cpu --disable_tqdm true --save_strategy no --do_predict"
    batches = "--per_device_train_batch_size 4 --per_device_eval_batch_size 2"
    return [*argv, *f"{quiet} {batches} --chunk_num 3 --learning_rate 1e-2 {flags}".split()]


@pytest.mark.parametrize(
    ("engine", "recipe"),
    [("zero2", "qa"), ("zero2", "tasks"), ("zero3", "ner"), ("zero3", "generation"), ("fsdp2", "glue")],
)
def test_a_task_is_learned_and_scored_as_one_process_scores_it(tmp_path, engine, recipe):
    assert in_two_processes(scenarios.recipe, engine, command(tmp_path, recipe)) == [0, 0]

    (*_, flags, metric), data, out = JOBS[recipe], tmp_path / "data", tmp_path / "out"
    report = json.loads((out / "report.json").read_text())
    assert (report["engine"], report["coverage"], report["metrics"][metric]) == (engine, 1, 1)
    alone = run_recipe(recipe, out, data, tmp_path / "alone", f"{flags} --do_train false --do_predict")
    assert alone["metrics"] == report["metrics"]
    assert [row["prediction"] for row in predictions(out)] == [
        row["prediction"] for row in predictions(tmp_path / "alone")
    ]
    assert cli.main(["check", str(out)]) == 0


def test_fsdp_refuses_an_embedding_that_encoder_and_decoder_share(tmp_path):
    assert in_two_processes(scenarios.recipe, "fsdp2", command(tmp_path, "generation")) == [2, 2]
    assert not (tmp_path / "out" / "report.json").exists()


def test_zero3_refuses_a_t5_whose_own_head_it_would_lose(tmp_path):
    argv = command(tmp_path, "generation")
    small.save_flan(tmp_path / "model")
    assert in_two_processes(scenarios.recipe, "zero3", [*argv, "--max_steps", "3"]) == [2, 2]
