"""Storage and transfer of weight chunks and model files."""
