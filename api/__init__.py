"""narrowfloat."""
