"""Formats as data, a plain reference rounding, and the `narrow` types and ops."""
