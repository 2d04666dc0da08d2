# A whole model on each GPU. The fastest choice whenever the model fits on one.
# accelerate launch --config_file recipes/configs/accelerate/ddp.yaml --num_processes N recipes/sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
