# Continued pretraining of every weight of an 8B model on one 24 GB card. Add --dataset_name FOLDER_OR_HUB_ID.
# `chunk-trl plan --task pretrain --config` with this file says what it would need.
model_name_or_path: Qwen/Qwen3-8B-Base
output_dir: outputs/pretrain-8b

dataset_streaming: true # starts at once and needs no disk, but shuffles only nearby blocks
max_length: 1024
max_steps: 2000 # 33 million tokens
warmup_steps: 0.03
per_device_train_batch_size: 16 # the blocks of a step; they go through the model in as few passes as fit
save_steps: 200
save_total_limit: 2
