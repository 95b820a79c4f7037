"""`voxkern run`: any command, with voxkern as the default back end of `torch.compile`."""
