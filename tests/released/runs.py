"""The commands whose output is stored. They run inside the archive's folder, so every path is relative."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / "stored.tar.xz"
ROOT_MARK = "{root}"  # stands in each .run.json for the folder that the archive is unpacked in
STEP = 5  # of the stored checkpoints: the first of a visit's two steps, in the second cycle

_CHUNKS = "--chunk_num 2 --chunk_update_interval 2"
_RUNS = {
    "kept_state": f"sft chats {_CHUNKS} --chunk_state cpu --chunk_assist_rank 4 --learning_rate 1e-2",
    "defaults": "sft chats --chunk_num 2",  # a later release may have other defaults, and must go on with these
    "dpo": f"dpo pairs {_CHUNKS} --chunk_state disk --chunk_assist_rank 4 --learning_rate 1e-2",
    "curlora": "sft chats --peft_type curlora --lora_r 4 --learning_rate 1e-2",
    "p_tuning": "sft chats --peft_type p_tuning --learning_rate 1e-2",
}
RUNS = list(_RUNS)
REPORTS = {
    "plan": "plan --model_name_or_path base --dataset_name chats.jsonl --use_cpu --max_steps 8 --json",
    "inspect": "inspect --model_name_or_path base --dataset_name chats.jsonl --use_cpu --json",
}


def command(run):
    recipe, data, *flags = _RUNS[run].split()
    paths = f"--model_name_or_path base --dataset_name {data}.jsonl --eval_dataset_name held_out_{data}.jsonl"
    sizes = f"--use_cpu --max_steps 8 --save_steps {STEP} --per_device_train_batch_size 2"
    return [recipe, *paths.split(), "--output_dir", run, *sizes.split(), *flags]
