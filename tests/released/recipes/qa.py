"""Extractive question answering, on SQuAD 1.1 or 2.0 or data in their layout.

    accelerate launch recipes/qa.py --model_name_or_path distilbert/distilbert-base-uncased \
        --dataset_name train-v2.0.json --eval_dataset_name dev-v2.0.json --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl qa` take the same flags, and --config reads them from YAML.
See docs/tasks.md.
"""

import sys

from transformers import AutoModelForQuestionAnswering, EvalPrediction

from chunk_trl import ChunkQuestionAnsweringTrainer, ChunkTrainingArguments
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.task_flags import parse_task_flags
from chunk_trl.launch.task_job import TaskJob
from chunk_trl.tasks.extraction import Extraction


def train(run: Run, flags: Flags) -> None:
    job = TaskJob(run, Extraction, AutoModelForQuestionAnswering)
    parts, held_out = job.trainer_parts(), job.data.held_out
    if held_out:
        # A question has as many windows as its context needs, and gets the best span of them all.
        parts["eval_examples"] = held_out.examples
        parts["post_process_function"] = lambda questions, _, logits: EvalPrediction(held_out.decode(logits), questions)
        parts["compute_metrics"] = lambda answers: job.task.score(answers.label_ids, answers.predictions)
    job.finish(ChunkQuestionAnsweringTrainer(job.model, flags.training, **parts))


def main(argv: list[str]) -> None:
    flags = parse_task_flags(ChunkTrainingArguments, Extraction, argv, "chunk-trl qa")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
