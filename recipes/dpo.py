"""Direct preference optimization with one copy of the model: every weight, one chunk at a time, or an adapter.

    accelerate launch recipes/dpo.py \
        --model_name_or_path outputs/sft --dataset_name pairs.jsonl --output_dir outputs/dpo

`torchrun`, `python` and `chunk-trl dpo` take the same flags, and --config reads them from YAML. See docs/dpo.md.
"""

import sys

from chunk_trl import ChunkDPOConfig, ChunkDPOTrainer
from chunk_trl.cli import exit_status
from chunk_trl.data import dpo_settings, prepare_dpo
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.tokenizer import load_tokenizer


def train(run: Run, flags: Flags) -> None:
    # The data comes before the weights, so that a fault in it shows before a long download.
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare_dpo, tokenizer, **dpo_settings(flags.training))
    run.plan(data.train, data.eval)

    model = load_model(flags, tokenizer)
    data.configure(model, flags.training)

    # The constructor scores the pairs with the starting weights. That table is the reference.
    trainer = ChunkDPOTrainer(
        model=model,
        args=flags.training,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        peft_config=run.peft_config,
    )
    run.train(trainer)
    metrics = run.save(trainer, data.stop_token_ids).get("metrics", {})
    if metrics.get("reward_margin") is not None:
        run.say(
            f"reward     accuracy {metrics['reward_accuracy']:.3f}, margin {metrics['reward_margin']:.3f}, held out"
        )


def main(argv: list[str]) -> None:
    flags = parse_flags(ChunkDPOConfig, argv, prog="chunk-trl dpo")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
