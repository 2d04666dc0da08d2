"""Supervised fine-tuning: every weight, one chunk at a time, or an adapter with --peft_type.

    accelerate launch recipes/sft.py \
        --model_name_or_path HuggingFaceTB/SmolLM2-135M --dataset_name train.jsonl --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl sft` take the same flags, and --config reads them from YAML. See docs/sft.md.
"""

import sys

from chunk_trl import ChunkSFTConfig, ChunkSFTTrainer
from chunk_trl.cli import exit_status
from chunk_trl.data import prepare_sft, sft_settings
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.tokenizer import load_tokenizer


def train(run: Run, flags: Flags) -> None:
    # The data comes before the weights, so that a fault in it shows before a long download.
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare_sft, tokenizer, **sft_settings(flags.training))
    run.plan(data.train, data.eval)

    model = load_model(flags, tokenizer)
    data.configure(model, flags.training)

    trainer = ChunkSFTTrainer(
        model=model,
        args=flags.training,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        peft_config=run.peft_config,
    )
    run.train(trainer)
    run.save(trainer, data.stop_token_ids)


def main(argv: list[str]) -> None:
    flags = parse_flags(ChunkSFTConfig, argv, prog="chunk-trl sft")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
