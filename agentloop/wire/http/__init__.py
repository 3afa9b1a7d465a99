"""HTTP for the wire kit, imported on first use. Start with `transport`, and then `session`."""
