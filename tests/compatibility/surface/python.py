"""What `import weightcache` gives."""

import dataclasses
import inspect
from inspect import Parameter

import weightcache


def describe(package=weightcache):
    for name in package.__all__:
        value = getattr(package, name)
        yield name
        if inspect.isclass(value):
            yield from _class(name, value, package)
        elif callable(value):
            yield from _call(name, value)


def _class(name, kind, package):
    for base in kind.__mro__[1:-1]:
        if base.__name__ in package.__all__ or base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}"
    if issubclass(kind, Exception):
        yield f"{name}.reason is {kind.reason}"
    if inspect.isfunction(kind.__init__):
        yield from _call(name, kind)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in {*fields, *dir(kind)} - set(dir(Exception)) - {"add_note"}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(kind, member, None)):
                yield from _call(f"{name}.{member}", method)


def _call(name, function):
    parameters = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for position, each in enumerate(parameters):
        if each.name.startswith("_"):
            continue
        if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} argument"
            continue
        if each.kind != Parameter.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at position {position}"
        if each.kind != Parameter.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by name"
        if each.default is Parameter.empty:
            yield f"{name} requires {each.name}"
        else:
            yield f"{name} defaults {each.name} to {each.default!r}"
