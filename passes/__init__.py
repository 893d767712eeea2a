"""Passes, their options and the pipelines."""
