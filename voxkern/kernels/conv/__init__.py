"""Convolutions: dense, grouped, depthwise and transposed.

A `problem` states one pass of one layer, and `algorithms` lists the ways to run it. Each algorithm has a
folder, and implements `interface`; start with `igemm`. The other modules are shared among them.
"""
