"""What this folder needs of torch's private interfaces."""
