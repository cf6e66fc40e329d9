"""Building and locating the llama.cpp programs and GPU modules."""
