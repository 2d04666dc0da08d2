"""Tag named entities, from CoNLL columns or JSON.

    accelerate launch recipes/ner.py --model_name_or_path distilbert/distilbert-base-uncased \
        --dataset_name train.conll --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl ner` take the same flags, and --config reads them from YAML.
See docs/tasks.md.
"""

import sys

from transformers import AutoModelForTokenClassification

from chunk_trl import ChunkTrainer, ChunkTrainingArguments
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.task_flags import parse_task_flags
from chunk_trl.launch.task_job import TaskJob
from chunk_trl.tasks.tagging import Tagging


def train(run: Run, flags: Flags) -> None:
    job = TaskJob(run, Tagging, AutoModelForTokenClassification)
    job.finish(ChunkTrainer(job.model, flags.training, **job.trainer_parts()))


def main(argv: list[str]) -> None:
    flags = parse_task_flags(ChunkTrainingArguments, Tagging, argv, "chunk-trl ner")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
