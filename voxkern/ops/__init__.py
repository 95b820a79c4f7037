"""The public functions, which check their arguments and call the `torch.library` ops in `library`."""
