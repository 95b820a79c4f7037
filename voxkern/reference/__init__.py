"""Naive reference implementations that the ops are checked against. They share no code with the ops."""
