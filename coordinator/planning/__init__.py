"""A planner for each kind of model. These connect the pure search to llama.cpp's dry run and to the devices."""
