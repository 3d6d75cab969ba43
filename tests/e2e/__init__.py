"""End-to-end tests. See docs/testing.md."""
