"""Give torch.compile a memory budget."""
