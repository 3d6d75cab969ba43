"""Whole-process measurements beside peers."""
