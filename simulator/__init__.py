"""Runs GPU programs, and unlowered functions, on the CPU."""
