"""Reads task options and app settings."""
