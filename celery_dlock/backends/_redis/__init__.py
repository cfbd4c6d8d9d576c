"""Redis and Valkey: one server (`single`), `sentinel`, `cluster` and `redlock`.

The first three carry out steps in one Lua script, and differ in how they find the primary. Redlock
keeps only leases.
"""
