"""`python -m attnc.torch` puts this folder on PYTHONPATH, so it must hold no other module."""
