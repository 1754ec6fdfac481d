"""The fields and inputs of the model types that the general rules do not fit."""

CONFIGS = {}
INPUTS = {}
