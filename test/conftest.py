import os

# Tests check the compiler as it is now, and leave nothing in the user's cache.
os.environ["NARROWFLOAT_CACHE"] = "off"
