"""How one op becomes lower IR."""
