# One GPU.
# accelerate launch --config_file training/accelerate/one-gpu.yaml -m nuvit_hf train DATA --out RUN
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
