"""Layers to tune, check, inspect and benchmark, taken from real models or from a user's file."""
