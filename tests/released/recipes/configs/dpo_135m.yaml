# SFT, then DPO, then the Hub, on a laptop's CPU:
#   chunk-trl sft --config recipes/configs/sft_135m.yaml --dataset_name answers.json
#   chunk-trl dpo --config recipes/configs/dpo_135m.yaml --dataset_name pairs.json --push_to_hub --hub_model_id you/name
model_name_or_path: outputs/sft-135m
output_dir: outputs/dpo-135m

chunk_num: 8
max_steps: 48 # the reference pass then scores only the 192 pairs that these steps meet
per_device_train_batch_size: 4
activation_checkpointing: false # turn it on for long pairs: slower steps, far less memory
