"""Checks a case's results, and times it."""
