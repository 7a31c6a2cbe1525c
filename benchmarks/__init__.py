"""Speed measurements. See docs/speed.md."""
