"""Turns a call's arguments into its keys."""
