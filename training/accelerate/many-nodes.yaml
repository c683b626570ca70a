# Two machines with four GPUs each, which share the run folder. training/train.slurm adds their addresses.
# accelerate launch --config_file training/accelerate/many-nodes.yaml -m nuvit_hf train DATA --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
same_network: true
rdzv_backend: static
