"""What an operator can ask about keys and calls."""
