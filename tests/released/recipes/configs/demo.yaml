# What `make demo` trains: every weight of SmolLM2-135M, on the model-written sample in demo/.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: demo/train.jsonl
eval_dataset_name: demo/held_out.jsonl
output_dir: outputs/demo
overwrite_output_dir: true

chunk_num: 8
num_train_epochs: 2
per_device_train_batch_size: 4
activation_checkpointing: false # the rows are short, so recomputing would cost time and save little memory
save_strategy: "no" # too short a run to be worth resuming
