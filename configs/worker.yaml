# LOCALAI_TOKEN=... localai-worker start --config configs/worker.yaml
name: attic

# The most to use of each device.
memory: 8GB

# A fixed port, for a firewall: 9480 on TCP and UDP, and 9481 on TCP.
listen: 0.0.0.0:9480

# Needed only where mDNS does not reach, and the token has no address that works.
peer:
  - coordinator.example:9470

cache_size: 100GB
