"""`voxkern bench`: `model` builds the user's model, `variants` measures it, and `command` reports."""
