"""The whole layer, and its weights."""
