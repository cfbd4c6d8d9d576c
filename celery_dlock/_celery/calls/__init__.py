"""Carries a call through: sending it, running it, or making it wait."""
