# A short continued pretraining that a laptop's CPU finishes in minutes. Add --dataset_name FILE_OR_FOLDER.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: outputs/pretrain-135m

chunk_num: 8
max_length: 512 # the block size
max_steps: 32
per_device_train_batch_size: 1
activation_checkpointing: false # turn it on for long blocks: slower steps, far less memory
