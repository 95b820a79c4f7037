"""The `torch.library` ops, a file per family. Their arguments arrive validated, with tensors as volumes.

Exported programs store op and argument names, so these never change. A new argument needs a default.
"""
