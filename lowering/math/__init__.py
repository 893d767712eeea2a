"""Elementary functions as inline IEEE arithmetic, which gives the same bits on every target."""
