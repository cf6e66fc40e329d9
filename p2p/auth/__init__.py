"""Authentication: the cluster token, the admission handshake, TLS and stored secrets."""
