"""Speech and image engines: gRPC backends that implement a subset of LocalAI's backend protocol."""
