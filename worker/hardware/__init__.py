"""This worker's devices, their measured speeds, and the reservations of their memory."""
