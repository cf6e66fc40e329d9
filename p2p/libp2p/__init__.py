"""Sessions over py-libp2p, with workarounds for its defects."""
