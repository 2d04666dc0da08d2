"""Llama-2-7B's shape from disk on a CPU, as a user runs it: plan, train, save and check. Needs no download.

    python -m benchmarks.memory.larger_than_memory [--layers N] [FLAG...]    # flags go to the plan and to the recipe

Exits 1 if a command fails, holds 5 GiB or more (mapped files included), or is more than 10% from its plan. It needs
40 GB in $TMPDIR, which must be a disk. The weights and the words are random.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

from benchmarks.memory.plan import GIB, LLAMA_7B
from chunk_trl.artifacts.fingerprint.record import TEXTS

MOST_BYTES, LARGEST_ERROR, LENGTH = 5 * GIB, 0.1, 1024
CHUNK_TRL = Path(sys.executable).with_name("chunk-trl")
RUN = (
    f"--use_cpu --dtype bfloat16 --chunk_weights disk --max_length {LENGTH} --per_device_train_batch_size 1 "
    "--activation_checkpointing true --learning_rate 1e-4 --warmup_steps 0 --lr_scheduler_type constant "
    "--save_strategy no --logging_steps 1 --chunk_num 64 --chunk_update_interval 1 --max_steps 2 "
    "--chunk_assist_rank full "  # as `auto` gives any longer run
    "--seed 998"  # the random order then begins with the highest chunk and the lowest
)


def write_model(folder: Path, layers: int) -> None:
    """A file for each matrix. One block of random numbers is repeated, since drawing all would take minutes."""
    tokens = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config = AutoConfig.for_model(**LLAMA_7B | {"num_hidden_layers": layers}, **tokens)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    block = (0.02 * torch.randn(1_000_003)).bfloat16().repeat(max(map(torch.Size.numel, shapes.values())) // 10**6 + 2)
    places = {name: f"model-{number:05}-of-{len(shapes):05}.safetensors" for number, name in enumerate(shapes, 1)}
    for name, size in shapes.items():
        values = block[random.randrange(10**6) :][: size.numel()].view(size)
        save_file({name: values + 1 if len(size) == 1 else values}, folder / places[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_words(folder: Path, data: Path) -> None:
    splitter = pre_tokenizers.Whitespace()
    probed = [word for word, _ in splitter.pre_tokenize_str(" ".join(TEXTS))]
    known = list(dict.fromkeys(["<pad>", "<s>", "</s>", "<unk>", *probed]))
    made_up = [f"w{number}" for number in range(LLAMA_7B["vocab_size"] - len(known))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(known + made_up)}, "<unk>"))
    backend.pre_tokenizer = splitter
    special = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    rows = ({"text": " ".join(random.choices(made_up[:256], k=LENGTH - 1))} for _ in range(64))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))


def command(*words: object) -> int:
    """The peak resident bytes of its largest process."""
    process = subprocess.Popen([CHUNK_TRL, *map(str, words)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"chunk-trl {words[0]} failed.")
    print(f"{words[0]}: {usage.ru_maxrss / 2**20:.2f} GiB, {usage.ru_utime + usage.ru_stime:.0f} CPU s", flush=True)
    return usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LLAMA_7B["num_hidden_layers"])
    options, others = parser.parse_known_args()
    set_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        base, data, out = (Path(scratch, name) for name in ("base", "rows.jsonl", "out"))
        write_model(base, options.layers)
        write_words(base, data)
        flags = [*RUN.split(), "--model_name_or_path", base, "--dataset_name", data, "--output_dir", out, *others]
        trained = command("sft", *flags)
        checked = command("check", out, "--prompt", "The river", "--max_new_tokens", 4)
        answer = subprocess.check_output([CHUNK_TRL, "plan", *map(str, flags), "--json"])
    planned = json.loads(answer)["host_peak_bytes"]
    error = planned / trained - 1
    print(f"planned: {planned / GIB:.2f} GiB, {error:+.1%}")
    return int(max(trained, checked) >= MOST_BYTES or abs(error) > LARGEST_ERROR)


if __name__ == "__main__":
    raise SystemExit(main())
