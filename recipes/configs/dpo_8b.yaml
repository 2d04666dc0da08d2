# SFT, then DPO of every weight of an 8B model on one 24 GB card, then the Hub:
#   chunk-trl sft --config recipes/configs/sft_8b.yaml --dataset_name answers.json
#   chunk-trl dpo --config recipes/configs/dpo_8b.yaml --dataset_name pairs.json --push_to_hub --hub_model_id you/name
# `chunk-trl plan --task dpo --config` with this file says what it would need.
model_name_or_path: outputs/sft-8b
output_dir: outputs/dpo-8b

beta: 0.1 # higher keeps the model nearer to the SFT run's
num_train_epochs: 1
# A step has 8 pairs, which go through the model one at a time if they do not fit at once.
