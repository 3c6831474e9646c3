# The environments, device, threads, memory and time that the rules request.


envvars:
    DEVICE_VARIABLE,


DEVICE = CONFIG.device
ANALYSIS_ENV = get_environment_file("analysis")
R_ENV = get_environment_file("r")
TORCH_ENV = get_environment_file(f"torch-{DEVICE}")

SHARD_THREADS = SESSION.shard_threads
NETWORK_THREADS = SESSION.network_threads
RESOURCES = SESSION.resources
NETWORK_RESOURCES = SESSION.network_resources
