"""What a compiler does with the graphs that we emit: what it fuses, and what memory it needs."""
