"""Rewrites of functional graphs, for `torch.compile` and for exported programs. Start at `rewrites.py`."""
