"""Does CURLoRA learn at its defaults? GSM8K answers, steps of 2 rows, loss on the first 32 test rows.

python -m benchmarks.curlora.learning --data DIR --ranks 16 64 128
python -m benchmarks.curlora.learning --data DIR --model distilbert/distilgpt2 --steps 24
python -m benchmarks.curlora.learning --data DIR --bases float nf4 --steps 12
"""

import argparse
from pathlib import Path

import torch
from peft import get_peft_model
from transformers import AutoTokenizer

from benchmarks.curlora.jobs import SMOLLM, evaluate, gsm8k, load_base, make_parser, remembered, train
from chunk_trl import CURLoRAConfig
from chunk_trl.curlora.layer import GAIN

BATCH_SIZE = 2
EVAL_ROWS = 32


def run(args: argparse.Namespace, base: str, rank: int | None) -> float:
    """Print one run, and return its fall in loss."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    held_out = gsm8k(args.data, tokenizer, "test", EVAL_ROWS)
    config = CURLoRAConfig(r=rank, seed=args.seed, task_type="CAUSAL_LM")
    rate = args.rate or config.default_learning_rate

    def trained_loss() -> float:
        torch.manual_seed(args.seed)
        model = get_peft_model(load_base(args.model, base == "nf4"), config)
        train(model, gsm8k(args.data, tokenizer, "train", args.steps * BATCH_SIZE), BATCH_SIZE, rate)
        return evaluate(model, held_out)

    start = {"model": args.model, "base": base}
    before = remembered(args.results, start, lambda: evaluate(load_base(args.model, base == "nf4"), held_out))
    settings = {**start, "r": config.r, "rate": rate, "gain": GAIN, "steps": args.steps, "seed": args.seed}
    after = remembered(args.results, settings, trained_loss)
    print(f"{args.model} {base} r={config.r} rate={rate:g} steps={args.steps}: {before:.3f} -> {after:.3f}", flush=True)
    return before - after


def main() -> None:
    parser = make_parser(__doc__, Path("outputs/curlora_learning.jsonl"))
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--ranks", type=int, nargs="+", default=[None])
    parser.add_argument("--bases", nargs="+", choices=["float", "nf4"], default=["float"])
    parser.add_argument("--rate", type=float, help="default: the config's own")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for rank in args.ranks:
        gains = {base: run(args, base, rank) for base in args.bases}
        if len(gains) == 2:
            print(f"NF4 gains {gains['nf4'] / gains['float']:.1%} of what the float base gains (target: 95%)")


if __name__ == "__main__":
    main()
