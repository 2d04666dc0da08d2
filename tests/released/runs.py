"""The commands whose output is stored. They run inside an archive's folder, so every path is relative."""

import contextlib
from pathlib import Path

from chunk_trl import cli

HERE = Path(__file__).resolve().parent
ROOT_MARK = "{root}"  # stands in each .run.json for the folder that the archive is unpacked in
STEP = 5  # of the stored checkpoints: the first of a visit's two steps, in the second cycle

_CHUNKS = "--chunk_num 2 --chunk_update_interval 2"
_LOW_RANK = "--chunk_assist_rank 4 --learning_rate 1e-2"
_CURLORA = "sft chats --peft_type curlora --lora_r 4 --learning_rate 1e-2"
# By the commit of the release. A run that leaves a setting out must go on with that release's default.
RUNS = {
    "4ac7836": {
        "kept_state": f"sft chats {_CHUNKS} --chunk_state cpu {_LOW_RANK}",
        "defaults": "sft chats --chunk_num 2",
        "dpo": f"dpo pairs {_CHUNKS} --chunk_state disk {_LOW_RANK}",
        "curlora": _CURLORA,
        "p_tuning": "sft chats --peft_type p_tuning --learning_rate 1e-2",
    },
    "943627a": {
        "kept_state": f"sft chats {_CHUNKS} --chunk_state cpu {_LOW_RANK}",
        "full_rank": f"sft chats {_CHUNKS} --chunk_assist_rank full",
        "full_rank_bf16": f"sft chats {_CHUNKS} --chunk_assist_rank full --dtype bfloat16 --learning_rate 1e-2",
        "dpo": f"dpo pairs {_CHUNKS}",
        "curlora": _CURLORA,
        "lora": "sft chats --peft_type lora --learning_rate 1e-2",
    },
}
# Each in two processes, under the engine that names it. That release gave both the low-rank assist.
SHARDED = {
    "943627a_sharded": {
        "fsdp2": f"sft chats {_CHUNKS} --fsdp",
        "zero2": f"sft chats {_CHUNKS} --deepspeed zero2.json --chunk_assist_rank full",
    }
}
REPORTS = {
    "plan": "plan --model_name_or_path base --dataset_name chats.jsonl --use_cpu --max_steps 8 --json",
    "inspect": "inspect --model_name_or_path base --dataset_name chats.jsonl --use_cpu --json",
}


def archive_of(release):
    return HERE / f"{release}.tar.xz"


def run_in(engine, folder, argv):
    with contextlib.chdir(folder):
        return cli.main(argv)


def command(release, run):
    recipe, data, *flags = (RUNS | SHARDED)[release][run].split()
    paths = f"--model_name_or_path base --dataset_name {data}.jsonl --eval_dataset_name held_out_{data}.jsonl"
    sizes = f"--use_cpu --max_steps 8 --save_steps {STEP} --per_device_train_batch_size 2"
    return [recipe, *paths.split(), "--output_dir", run, *sizes.split(), *flags]
