# DDP on two machines of eight GPUs. Run it on both, with R = 0 and 1 and the first one's address. They must share output_dir.
# accelerate launch --config_file recipes/configs/accelerate/two_nodes.yaml --machine_rank R --main_process_ip HOST recipes/sft.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
