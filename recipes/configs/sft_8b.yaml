# A full fine-tune of an 8B model on one 24 GB card. Add --dataset_name FILE.
# `chunk-trl plan --gpu_memory 24GiB --config` with this file says what it would need.
model_name_or_path: Qwen/Qwen3-8B
output_dir: outputs/sft-8b

chunk_num: auto # as few as fit beside the weights
chunk_state: reset # `cpu` keeps Adam's state between turns, at 12 bytes a weight of host memory
max_length: 1024
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
