"""Tune a causal model on a prompted task: SST-2, the eight of SuperGLUE, SQuAD or DROP.

    accelerate launch recipes/tasks.py --model_name_or_path HuggingFaceTB/SmolLM2-135M \
        --task_name boolq --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl tasks` take the same flags, and --config reads them from YAML.
See docs/tasks.md.
"""

import sys

from transformers import AutoModelForCausalLM

from chunk_trl import ChunkSeq2SeqTrainer, ChunkSeq2SeqTrainingArguments
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.task_flags import parse_task_flags
from chunk_trl.launch.task_job import TaskJob
from chunk_trl.tasks.prompted import Prompted


def train(run: Run, flags: Flags) -> None:
    job = TaskJob(run, Prompted, AutoModelForCausalLM)
    job.finish(ChunkSeq2SeqTrainer(job.model, flags.training, **job.trainer_parts()))


def main(argv: list[str]) -> None:
    flags = parse_task_flags(ChunkSeq2SeqTrainingArguments, Prompted, argv, "chunk-trl tasks")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
