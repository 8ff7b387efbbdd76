"""Fits whose workers are slow, stall, die and join."""
