"""The few names of `typing` that the core needs while running.

Importing `typing` would double the time of `import knobs`, so type checkers get the real names and Python gets these.
"""

__all__ = ["TYPE_CHECKING", "Generic", "TypeVar", "overload"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import Generic, TypeVar, overload
else:

    class Generic:
        __slots__ = ()
        __class_getitem__ = classmethod(type(list[int]))

    def TypeVar(name, **_):
        return name

    def overload(function):
        return function
