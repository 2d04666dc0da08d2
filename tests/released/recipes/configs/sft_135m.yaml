# A short full fine-tune that a laptop's CPU finishes in minutes. Add --dataset_name FILE.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: outputs/sft-135m

chunk_num: 8 # more chunks take less memory and time a step, but each weight gets fewer turns
max_steps: 32
per_device_train_batch_size: 2
activation_checkpointing: false # turn it on for long rows: slower steps, far less memory
