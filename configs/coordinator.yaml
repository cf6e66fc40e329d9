# localai-coordinator serve --config configs/coordinator.yaml
# Any flag can be written here. The environment overrides this file, and flags override both.

# Loaded at start. Models in the folder load when they are asked for.
models:
  - HuggingFaceTB/SmolLM2-360M-Instruct
models_path: ./models

# Serve the whole network. The first start makes the files api-key and admin-key in the data folder.
address: 0.0.0.0:8080

# Leave some of this machine to its owner.
memory: 80%

# Give memory back when nobody is asking.
watchdog_idle: true
watchdog_idle_timeout: 30m
