"""Whether seeded runs end with the same weights, to the bit, here and in another checkout of this project.

    python -m benchmarks.resuming.same_bits OTHER_CHECKOUT    # exits 1 if any tensor differs

It is the test of a change that should leave training as it is. The assist and the rate are given, since a release may
change their defaults.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

_CHUNKS = "--chunk_num 3 --chunk_update_interval 2 --chunk_assist_rank 16"
RUNS = {
    "SFT, fp32, kept state": f"sft --dataset_name answers.jsonl {_CHUNKS} --chunk_state cpu",
    "SFT, bf16, reset state": f"sft --dataset_name answers.jsonl {_CHUNKS} --chunk_state reset --dtype bfloat16",
    "DPO, fp32, state on disk": f"dpo --dataset_name pairs.jsonl {_CHUNKS} --chunk_state disk",
    "CURLoRA, fp32": "sft --dataset_name answers.jsonl --peft_type curlora --lora_r 8",
}
_EVERY_RUN = "--model_name_or_path base --use_cpu --max_steps 14 --per_device_train_batch_size 2 --learning_rate 3e-3"
_TRAIN = "import sys; from chunk_trl import cli; sys.exit(any(cli.main(run.split()) for run in sys.argv[1:]))"


def write_inputs(folder: Path) -> None:
    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, "3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder / "base")
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4, vocab_size=96)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes, attention_dropout=0.1)).save_pretrained(folder / "base")
    for name, columns in {"answers": ("prompt", "completion"), "pairs": ("prompt", "chosen", "rejected")}.items():
        texts = (f" {' '.join(map(str, torch.randint(4, 96, (3 + n % 7,)).tolist()))}" for n in range(1000))
        rows = [json.dumps({column: next(texts) for column in columns}) for _ in range(24)]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))


def train(checkout: Path, folder: Path, side: str) -> list[dict[str, torch.Tensor]]:
    runs = [f"{flags} {_EVERY_RUN} --output_dir {side}/{number}" for number, flags in enumerate(RUNS.values())]
    environment = {**os.environ, "PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", _TRAIN, *runs], cwd=folder, env=environment, check=True, stdout=sys.stderr)
    return [load_file(next(folder.glob(f"{side}/{number}/*model.safetensors"))) for number in range(len(RUNS))]


def main(other: Path) -> int:
    if not (other / "chunk_trl").is_dir():
        raise SystemExit(f"{other} is not a checkout of this project.")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        results = train(Path(__file__).resolve().parents[2], folder, "ours"), train(other.resolve(), folder, "other")
    print("| Run | Tensors | That differ |\n|---|---|---|")
    failed = False
    for run, ours, theirs in zip(RUNS, *results, strict=True):
        names = ours.keys() | theirs.keys()
        same = sum(torch.equal(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
        print(f"| {run} | {len(names)} | {len(names) - same} |")
        failed |= same < len(names)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
