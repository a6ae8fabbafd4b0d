"""What spans graphs and steps."""
