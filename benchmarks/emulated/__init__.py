"""The comparison with llama.cpp on emulated GPUs, which shows the cost of everything but the arithmetic."""
