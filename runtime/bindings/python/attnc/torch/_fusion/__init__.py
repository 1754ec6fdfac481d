"""Whole layers inside a model."""
