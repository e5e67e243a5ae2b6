"""Models with real shapes and random weights."""
