"""Turning a function that uses handles into a pure one, and finding what it depends on."""
