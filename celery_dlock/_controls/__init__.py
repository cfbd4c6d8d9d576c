"""What a program or an operator can do to a key: pause it, or override its limit."""
