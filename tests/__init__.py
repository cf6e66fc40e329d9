import os

# No test or benchmark may contact llama.cpp's release host. A test of downloads sets both variables.
os.environ["LOCALAI_RUNTIME_SOURCE"] = "build"
