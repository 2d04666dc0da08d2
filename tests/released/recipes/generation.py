"""Write a target from a source, such as a summary, with an encoder-decoder or a causal model.

    accelerate launch recipes/generation.py --model_name_or_path google-t5/t5-small \
        --dataset_name papers.jsonl --source_prefix 'summarize: ' --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl generation` take the same flags, and --config reads them from YAML.
See docs/tasks.md.
"""

import sys

from chunk_trl import ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.task_flags import parse_task_flags
from chunk_trl.launch.task_job import TaskJob
from chunk_trl.tasks.generation import Generation


def train(run: Run, flags: Flags) -> None:
    job = TaskJob(run, Generation)
    job.finish(ChunkSeq2SeqTrainer(job.model, flags.training, **job.trainer_parts()))


def main(argv: list[str]) -> None:
    flags = parse_task_flags(ChunkSeq2SeqTrainingArguments, Generation, argv, "chunk-trl generation")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
