"""Redis and Valkey: one server (`single`), `sentinel`, `cluster` and `redlock`.

Each operation is a Lua script. The four stores differ in which servers they run it on.
"""
