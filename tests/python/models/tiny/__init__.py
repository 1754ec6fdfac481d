"""Tiny random models of every type in Transformers, and the ways in which they are run."""
