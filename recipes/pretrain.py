"""Pretraining on raw text, packed into full blocks: continued, or with --from_scratch from a config.

    accelerate launch recipes/pretrain.py \
        --model_name_or_path HuggingFaceTB/SmolLM2-135M --dataset_name books/ --output_dir outputs/mine

`torchrun`, `python` and `chunk-trl pretrain` take the same flags, and --config reads them from YAML.
See docs/pretrain.md.
"""

import sys

from chunk_trl import ChunkPretrainConfig, ChunkPretrainTrainer
from chunk_trl.cli import exit_status
from chunk_trl.data import prepare_pretrain, pretrain_settings
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.scratch import load_config, new_model
from chunk_trl.launch.tokenizer import load_tokenizer


def train(run: Run, flags: Flags) -> None:
    # The data comes before the weights, so that a fault in it shows before a long download.
    tokenizer = load_tokenizer(flags)
    config = load_config(flags, tokenizer) if flags.training.from_scratch else None
    data = run.read_data(prepare_pretrain, tokenizer, **pretrain_settings(flags.training))
    run.plan(data.train, data.eval, config=config)

    model = load_model(flags, tokenizer) if config is None else new_model(flags, config)
    data.configure(model, flags.training)
    flags.training.dataset_kwargs = {"skip_prepare_dataset": True}  # the blocks are packed already

    trainer = ChunkPretrainTrainer(
        model=model,
        args=flags.training,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        peft_config=run.peft_config,
    )
    run.train(trainer)

    scored = [entry for entry in trainer.state.log_history if "eval_perplexity" in entry]
    before = {"perplexity_before": scored[0]["eval_perplexity"]} if scored and scored[0]["step"] == 0 else {}
    run.save(trainer, data.stop_token_ids, before)
    if before:
        run.say(f"perplexity {scored[0]['eval_perplexity']:.2f} before, {scored[-1]['eval_perplexity']:.2f} after")


def main(argv: list[str]) -> None:
    flags = parse_flags(ChunkPretrainConfig, argv, prog="chunk-trl pretrain")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
