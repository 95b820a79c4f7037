"""The passes, a file per family. Each has a launcher, a torch fallback, a tuning key and candidate configs.

Launchers are imported only when a plan is built, since the torch fallback has to work without Triton.
"""
