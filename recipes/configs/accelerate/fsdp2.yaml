# FSDP2 splits the weights, as ZeRO-3 does, and needs no other package.
# accelerate launch --config_file recipes/configs/accelerate/fsdp2.yaml --num_processes N recipes/sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 2
