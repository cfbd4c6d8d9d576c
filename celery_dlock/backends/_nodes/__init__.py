"""Steps on ZooKeeper and Consul, which keep small values under paths and run no code of ours.

A step reads what it needs, is carried out in Python, and commits if that has not changed. All is
under ``PREFIX.leases/v2``:

* ``keys/BUCKET/DIGEST`` is the root of a B-tree with all rows of one key. Its version guards them.
* ``keys/BUCKET`` is the bucket's *floor*: the highest stamp of the roots that were deleted from it.
* ``pages/BUCKET/ID`` is a further page of a tree, or the data of a row if that is large.
* ``names/FAMILY/BUCKET/DIGEST`` exists for each name with rows.
* ``rows`` and ``order`` hold the indexes, which have no root.
* ``claims/DIGEST`` says for a moment which step goes first on a busy key.
"""
