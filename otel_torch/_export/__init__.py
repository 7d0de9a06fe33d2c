"""Takes finished spans to their destinations. docs/delivery.md describes what users see of it."""
