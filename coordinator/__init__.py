"""Places models on workers and serves them over HTTP."""
