"""On-policy distillation: the student answers, and learns the teacher's odds for each token of its answer.

    accelerate launch recipes/distill.py --model_name_or_path Qwen/Qwen2.5-0.5B-Instruct \
        --teacher_model_name_or_path Qwen/Qwen2.5-7B-Instruct --dataset_name prompts.jsonl --output_dir outputs/student

`torchrun`, `python` and `chunk-trl distill` take the same flags, and --config reads them from YAML. See docs/rl.md.
"""

import sys

from chunk_trl import ChunkDistillationConfig, ChunkDistillationTrainer
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.teacher import require_teacher
from chunk_trl.launch.tokenizer import load_tokenizer
from chunk_trl.objectives.distill import distill_settings, prepare_distill


def train(run: Run, flags: Flags) -> None:
    require_teacher(flags)
    # The vocabularies and the data come before the weights, so that a fault in them shows before a long download.
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare_distill, tokenizer, **distill_settings(flags.training))
    run.plan(data.train, data.eval)

    model = load_model(flags, tokenizer)
    data.configure(model, flags.training)

    trainer = ChunkDistillationTrainer(
        model=model,
        teacher_model=flags.training.teacher_model_name_or_path,
        args=flags.training,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        peft_config=run.peft_config,
    )
    run.say("\nThe loss is the student's divergence from the teacher, in nats for each token of its own answers.")
    run.train(trainer)
    run.save(trainer, data.stop_token_ids)


def main(argv: list[str]) -> None:
    flags = parse_flags(ChunkDistillationConfig, argv, prog="chunk-trl distill")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
