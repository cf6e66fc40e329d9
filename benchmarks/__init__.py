"""Benchmarks of localai-cluster, with llama.cpp's own RPC as the baseline."""
