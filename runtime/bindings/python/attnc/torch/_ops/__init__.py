"""Attention as PyTorch operators. Importing any of these modules imports PyTorch."""
