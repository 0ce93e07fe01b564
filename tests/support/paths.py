"""Paths of the repository's directories that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MODEL_FIXTURES = ROOT / "tests" / "fixtures" / "models"
CATALOG_FIXTURES = ROOT / "tests" / "fixtures" / "catalogs"
