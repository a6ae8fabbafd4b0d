"""What the nodes of a joint graph mean."""
