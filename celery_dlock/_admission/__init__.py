"""Who may start, who waits, and who goes next.

`state` and `waiter` say what a store holds. `rules` decides, and `plan` applies that to a line,
both with no I/O. `changes` writes each decision as changes to rows. `gate` asks the store.
"""
