"""Measures, stores and looks up the config that each pass runs with. Nothing here is specific to an op."""
