"""The RPC proxy in front of a ggml-rpc-server."""
