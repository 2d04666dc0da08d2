"""KTO on answers that are marked as desirable or not, with one copy of the model: every weight, or an adapter.

    accelerate launch recipes/kto.py \
        --model_name_or_path outputs/sft --dataset_name judged.jsonl --output_dir outputs/kto

`torchrun`, `python` and `chunk-trl kto` take the same flags, and --config reads them from YAML. See docs/rl.md.
"""

import sys

from chunk_trl import ChunkKTOConfig, ChunkKTOTrainer
from chunk_trl.cli import exit_status
from chunk_trl.data import kto_settings, prepare_kto
from chunk_trl.data.judged import class_weights
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.tokenizer import load_tokenizer


def train(run: Run, flags: Flags) -> None:
    args = flags.training
    # The data comes before the weights, so that a fault in it shows before a long download.
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare_kto, tokenizer, **kto_settings(args))
    if not flags.given.keys() & {"desirable_weight", "undesirable_weight"}:
        args.desirable_weight, args.undesirable_weight = class_weights(data.train)
    run.say(f"Weights in the loss: desirable {args.desirable_weight:.3g}, undesirable {args.undesirable_weight:.3g}.")
    run.plan(data.train, data.eval)

    model = load_model(flags, tokenizer)
    data.configure(model, args)

    # The constructor scores the rows with the starting weights. That table is the reference.
    trainer = ChunkKTOTrainer(
        model=model,
        args=args,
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
    flags = parse_flags(ChunkKTOConfig, argv, prog="chunk-trl kto")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
