"""Each module is a group. Each of its public functions is a scenario, and gets a new `World`."""

import inspect


def of(module):
    return [
        member
        for name, member in vars(module).items()
        if inspect.isfunction(member) and member.__module__ == module.__name__ and name[0] != "_"
    ]
