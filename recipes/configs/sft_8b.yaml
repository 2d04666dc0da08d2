# A full fine-tune of an 8B model on one 24 GB card. Add --dataset_name FILE.
# `chunk-trl plan --gpu_memory 24GiB --config` with this file says what it would need.
model_name_or_path: Qwen/Qwen3-8B
output_dir: outputs/sft-8b

chunk_state: reset # `cpu` keeps Adam's state between turns, at 12 bytes a weight of host memory
num_train_epochs: 1
# A step has 8 rows, which go through the model in as few passes as fit.
