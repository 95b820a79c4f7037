"""The `torch.compile` back end. torch finds `backend.compile_graph` through an entry point."""
