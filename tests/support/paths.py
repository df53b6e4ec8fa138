"""Where the tests find the repository, and the outside test files that may lie beside it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared/data"
