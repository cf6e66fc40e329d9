"""Peer-to-peer layer: discovers and connects the nodes that share a token. It has no dependency on models."""
