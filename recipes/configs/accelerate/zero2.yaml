# ZeRO-2 splits the active chunk's optimizer state and gradient. The weights stay whole.
# accelerate launch --config_file recipes/configs/accelerate/zero2.yaml --num_processes N recipes/sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
  gradient_clipping: auto
num_machines: 1
num_processes: 2
