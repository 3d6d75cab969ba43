"""Real MySQL and MariaDB servers, the relay and the tools that judge it. See docs/testing.md."""
