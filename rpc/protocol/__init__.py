"""The wire formats: llama.cpp's RPC, and the operations between the proxies."""
