#!/usr/bin/env bash
# ChunkFT's launcher interface, on chunk-trl's recipes. --help lists the variables that it reads.
#
#   TASK_MODE=glue TASK_NAME=sst2 MODEL_NAME_OR_PATH=... scripts/run_chunkft.sh [chunk_num] [interval] [-- flags]
set -euo pipefail

usage="usage: [VARIABLE=value ...] $0 [chunk_num] [interval] [-- extra flags]"
root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
flags=()

variables() {
    cat <<'END'
Starts a recipe with torchrun, on GPUs or a CPU. Extra flags override the variables. Switches are 1 or 0, and a
variable with no default here takes the recipe's own. A wrong variable exits with 2, and a failed recipe with 1.

  MODEL_NAME_OR_PATH      required
  TASK_MODE               glue (default), qa, ner, generation, tasks, instruct (the sft recipe) or pretrain
  TASK_NAME               for glue and tasks: sst2, but none for glue on data of your own
  DATASET_NAME            a file, a folder or a Hub id; required for qa, ner and generation
  DATASET_DIR             data: instruct reads its *.json, and pretrain its *.txt
  OUTPUT_DIR              outputs/<mode>_chunkft; the model goes to $OUTPUT_DIR/model
  MAX_SEQ_LENGTH          512 for glue, qa and ner; unset, instruct keeps rows whole
  MODEL_MAX_LENGTH        512 for generation and tasks, with MAX_SOURCE_LENGTH (1024) and MAX_TARGET_LENGTH
  BLOCK_SIZE              512 for pretrain
  PEFT_TYPE, LORA_RANK    none; 8, but for curlora its own
  MODEL_TYPE, TASK_TYPE   detected; a TASK_TYPE that does not fit gets a warning
  NUM_GPUS, PORT          1, and a free one; on a CPU, NUM_GPUS counts processes
  USE_DEEPSPEED           0; DEEPSPEED_CONFIG is recipes/configs/deepspeed/zero2.json
  ENABLE_CHUNKFT          1: --chunk_tuning
  GRADIENT_CHECKPOINTING  --activation_checkpointing
  EVALUATION_STRATEGY     --eval_strategy

Each of these is the flag of its name in lower case:

  DO_TRAIN (1), DO_EVAL (1), DO_PREDICT (0), NUM_TRAIN_EPOCHS (3), SEED (42), PER_DEVICE_TRAIN_BATCH_SIZE (8),
  PER_DEVICE_EVAL_BATCH_SIZE (8), FP16, OPTIM, LEARNING_RATE, WEIGHT_DECAY, MAX_STEPS, WARMUP_RATIO,
  LR_SCHEDULER_TYPE, LOGGING_STEPS, SAVE_STRATEGY, SAVE_STEPS, SAVE_TOTAL_LIMIT, CHUNK_NUM, CHUNK_UPDATE_INTERVAL,
  CHUNK_STRATEGY (row), ENABLE_CHUNK_PREFETCH

The library reads these, with or without this script:

  CHUNKFT_ENABLE_PREFETCH (1)    fetch the next chunk's optimizer state, or the next layer, ahead
  CHUNKFT_ASYNC_OFFLOAD (1)      put a resting chunk's state away in the background
  CHUNKFT_PIN_MEMORY (1)         keep that state, and streamed weights, in pinned memory
  CHUNKFT_CUDA_SYNC (0)          at each switch of chunks, wait for the GPU
  CHUNKFT_EMPTY_CACHE (0)        at each switch, empty its cache
  CHUNKFT_DEBUG_GPU_USAGE (0)    at each switch, log its memory
  CHUNKFT_ENABLE_MONKEY_PATCHES  accepted with a note: there are none
END
}

refuse() {
    printf 'Error: %s\n' "$1" >&2
    exit 2
}

# is_on VARIABLE DEFAULT
is_on() {
    case ${!1:-$2} in
        1 | [Tt]rue | TRUE | yes | on) return 0 ;;
        0 | [Ff]alse | FALSE | no | off) return 1 ;;
        *) refuse "$1 is '${!1}'; use 1 or 0." ;;
    esac
}

# value FLAG VALUE. Without a value there is no flag, and the recipe's default applies.
value() {
    if [[ $2 == -* ]]; then flags+=("--$1=$2"); elif [[ -n $2 ]]; then flags+=("--$1" "$2"); fi
}

# switch FLAG VARIABLE
switch() {
    if [[ -z ${!2:-} ]]; then return; elif is_on "$2" 0; then value "$1" true; else value "$1" false; fi
}

# has_extra FLAG...
has_extra() {
    local word name
    for word in ${extra[@]+"${extra[@]}"}; do
        for name in "$@"; do
            [[ ${word//-/_} == "__$name" || ${word//-/_} == "__$name="* ]] && return 0
        done
    done
    return 1
}

for name in CHUNK_NUM CHUNK_UPDATE_INTERVAL; do
    case ${1:---} in
        --) break ;;
        -h | --help) printf '%s\n\n' "$usage" && variables && exit ;;
        auto | [0-9]*) printf -v "$name" %s "$1" && shift ;;
    esac
done
[[ $# == 0 || $1 == -- ]] || refuse "'$1' is no chunk_num or interval; flags go after --."$'\n'"$usage"
extra=("${@:2}")

mode=${TASK_MODE:-glue}
recipe=$mode
names_data() { [[ -n ${DATASET_NAME:-} ]] || has_extra dataset_name dataset_dir train_file config; }
case $mode in
    glue)
        # A table of the user's own is not SST-2, unless they say so.
        if names_data; then value task_name "${TASK_NAME:-}"; else value task_name "${TASK_NAME:-sst2}"; fi
        value dataset_name "${DATASET_NAME:-}"
        value max_length "${MAX_SEQ_LENGTH:-512}"
        ;;
    qa | ner)
        names_data || refuse "TASK_MODE=$mode needs DATASET_NAME: a file, a folder or a Hub id."
        value dataset_name "${DATASET_NAME:-}"
        value max_length "${MAX_SEQ_LENGTH:-512}"
        ;;
    generation | tasks)
        if [[ $mode == tasks ]]; then
            value task_name "${TASK_NAME:-sst2}"
        else
            names_data || refuse "TASK_MODE=$mode needs DATASET_NAME: a file, a folder or a Hub id."
        fi
        value dataset_name "${DATASET_NAME:-}"
        value max_length "${MODEL_MAX_LENGTH:-512}"
        value max_source_length "${MAX_SOURCE_LENGTH:-1024}"
        value max_target_length "${MAX_TARGET_LENGTH:-}"
        ;;
    instruct)
        recipe=sft
        value dataset_name "${DATASET_DIR:-data}/*.json"
        value max_length "${MAX_SEQ_LENGTH:-}"
        ;;
    pretrain)
        value dataset_name "${DATASET_DIR:-data}/*.txt"
        value max_length "${BLOCK_SIZE:-512}"
        ;;
    *) refuse "TASK_MODE is '$mode'; use glue, qa, ner, generation, tasks, instruct or pretrain." ;;
esac

if [[ -z ${MODEL_NAME_OR_PATH:-} ]] && ! has_extra model_name_or_path config; then
    refuse "MODEL_NAME_OR_PATH is not set. Give a model's folder or its Hub id."
fi
value model_name_or_path "${MODEL_NAME_OR_PATH:-}"
value output_dir "${OUTPUT_DIR:-outputs/${mode}_chunkft}/model"
value lora_task_type "${TASK_TYPE:-}"
value peft_type "${PEFT_TYPE:-}"
case ${PEFT_TYPE:-} in
    '' | ia3 | p_tuning | prefix_tuning | prompt_tuning) ;;
    curlora) value lora_r "${LORA_RANK:-}" ;;
    *) value lora_r "${LORA_RANK:-8}" ;;
esac

switch do_train DO_TRAIN
switch do_eval DO_EVAL
if is_on DO_EVAL 1; then value eval_strategy "${EVALUATION_STRATEGY:-}"; fi
if [[ $mode != instruct && $mode != pretrain ]]; then
    switch do_predict DO_PREDICT
elif is_on DO_PREDICT 0; then
    echo "Note: TASK_MODE=$mode has nothing to predict, so DO_PREDICT is not used." >&2
fi

switch fp16 FP16
switch activation_checkpointing GRADIENT_CHECKPOINTING
if is_on USE_DEEPSPEED 0; then value deepspeed "${DEEPSPEED_CONFIG:-$root/recipes/configs/deepspeed/zero2.json}"; fi

value optim "${OPTIM:-}"
value learning_rate "${LEARNING_RATE:-}"
value weight_decay "${WEIGHT_DECAY:-}"
if [[ -n ${MAX_STEPS:-} ]]; then value max_steps "$MAX_STEPS"; fi
value num_train_epochs "${NUM_TRAIN_EPOCHS:-3}"
value warmup_ratio "${WARMUP_RATIO:-}"
value lr_scheduler_type "${LR_SCHEDULER_TYPE:-}"
value per_device_train_batch_size "${PER_DEVICE_TRAIN_BATCH_SIZE:-8}"
value per_device_eval_batch_size "${PER_DEVICE_EVAL_BATCH_SIZE:-8}"
value seed "${SEED:-42}"
value logging_steps "${LOGGING_STEPS:-}"
value save_strategy "${SAVE_STRATEGY:-}"
value save_steps "${SAVE_STEPS:-}"
value save_total_limit "${SAVE_TOTAL_LIMIT:-}"

if is_on ENABLE_CHUNKFT 1; then
    value chunk_tuning true
    value chunk_num "${CHUNK_NUM:-}"
    value chunk_update_interval "${CHUNK_UPDATE_INTERVAL:-}"
    value chunk_strategy "${CHUNK_STRATEGY:-row}"
    switch enable_chunk_prefetch ENABLE_CHUNK_PREFETCH
else
    value chunk_tuning false
fi

[[ ${NUM_GPUS:-1} =~ ^[1-9][0-9]*$ ]] || refuse "NUM_GPUS is '$NUM_GPUS'; use a whole number from 1 up (on a CPU, of processes)."
[[ ${PORT:-0} =~ ^[0-9]+$ ]] || refuse "PORT is '$PORT'; use a number, or leave it unset to take a free one."
if [[ -n ${PORT:-} ]]; then
    meeting=(--master_port "$PORT")
else
    meeting=(--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 --local_addr 127.0.0.1)
fi
torchrun=$(command -v torchrun || command -v "$root/.venv/bin/torchrun") ||
    refuse "torchrun is not on the PATH. Activate the environment that chunk-trl is installed in."

command=("$torchrun" --nproc_per_node "${NUM_GPUS:-1}" "${meeting[@]}" "$root/recipes/$recipe.py" "${flags[@]}")
printf '%q ' "${command[@]}" >&2  # without the extra flags, which may hold a token
echo >&2
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${command[@]}" ${extra[@]+"${extra[@]}"}
