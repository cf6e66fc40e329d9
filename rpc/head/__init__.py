"""The RPC proxy between an engine and its shards."""
