"""Reference data that may not be redistributed. Tests that need it skip where it is missing."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data is not here")
