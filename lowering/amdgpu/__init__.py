"""Lowerings for AMD GPUs."""
