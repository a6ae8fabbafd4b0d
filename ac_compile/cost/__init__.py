"""What ops cost."""
