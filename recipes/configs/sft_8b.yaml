# A full fine-tune of an 8B model on one 24 GB card. Add --dataset_name FILE.
# Not run: the sizes below are arithmetic, not measurements.
model_name_or_path: Qwen/Qwen3-8B
output_dir: outputs/sft-8b

chunk_num: 32 # bf16 weights take about 15 GiB, and the active chunk 16 bytes a weight: about 4 GiB
chunk_state: reset # `cpu` keeps Adam's state between turns, at 8 bytes a weight of host memory or more
max_length: 1024
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
