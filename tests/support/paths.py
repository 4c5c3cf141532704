"""Locations of the test data in the repository."""

from pathlib import Path

FIXTURES_DIRECTORY = Path(__file__).resolve().parents[1] / "fixtures"
