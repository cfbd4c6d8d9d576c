"""What one process keeps: its stores, their threads, and what a fork resets."""
