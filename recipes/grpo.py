"""Reinforcement learning from rewards (GRPO) with one copy of the model: every weight, or an adapter.

    accelerate launch recipes/grpo.py --model_name_or_path Qwen/Qwen2.5-0.5B-Instruct \
        --dataset_name sums.jsonl --reward_funcs final_answer_match --output_dir outputs/grpo

`torchrun`, `python` and `chunk-trl grpo` take the same flags, and --config reads them from YAML. See docs/rl.md.
"""

import sys

from chunk_trl import ChunkGRPOConfig, ChunkGRPOTrainer
from chunk_trl.cli import exit_status
from chunk_trl.launch.flags import Flags, parse_flags
from chunk_trl.launch.model import load_model
from chunk_trl.launch.run import Run
from chunk_trl.launch.scoring import open_run
from chunk_trl.launch.tokenizer import load_tokenizer
from chunk_trl.objectives.grpo import grpo_settings, prepare_grpo, require_rewards


def train(run: Run, flags: Flags) -> None:
    # The data and the rewards come before the weights, so that a fault in them shows before a long download.
    require_rewards(flags.training)
    tokenizer = load_tokenizer(flags)
    data = run.read_data(prepare_grpo, tokenizer, **grpo_settings(flags.training))
    run.plan(data.train, data.eval)

    model = load_model(flags, tokenizer)
    data.configure(model, flags.training)

    trainer = ChunkGRPOTrainer(
        model=model,
        reward_funcs=flags.training.reward_funcs,
        args=flags.training,
        train_dataset=data.train,
        eval_dataset=data.eval,
        processing_class=tokenizer,
        peft_config=run.peft_config,
    )
    run.train(trainer)
    run.save(trainer, data.stop_token_ids)


def main(argv: list[str]) -> None:
    flags = parse_flags(ChunkGRPOConfig, argv, prog="chunk-trl grpo")
    with open_run(flags) as run:
        if not run.finished:
            train(run, flags)
        run.push()


if __name__ == "__main__":
    sys.exit(exit_status(main))
