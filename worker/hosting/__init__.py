"""The components of a deployment that a worker runs: engines and shards."""
