# A CURLoRA adapter on a 4-bit 8B base, for a small card. Needs bitsandbytes. Add --dataset_name FILE.
model_name_or_path: Qwen/Qwen3-8B
output_dir: outputs/sft-8b-curlora

peft_type: curlora # rank, targets and learning rate take the method's own defaults
load_in_4bit: true # about a third of the memory of bf16, for slower steps and a slightly worse base
num_train_epochs: 1
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
