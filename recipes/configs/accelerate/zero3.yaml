# ZeRO-3 splits the weights too, for a model that fits on no single GPU.
# accelerate launch --config_file recipes/configs/accelerate/zero3.yaml --num_processes N recipes/sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: true
  zero3_save_16bit_model: true
num_machines: 1
num_processes: 2
