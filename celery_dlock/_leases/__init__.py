"""Acquires, renews and releases leases."""
