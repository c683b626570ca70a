# The GPUs of one machine. Set num_processes to their number.
# accelerate launch --config_file training/accelerate/many-gpus.yaml -m nuvit_hf train DATA --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
