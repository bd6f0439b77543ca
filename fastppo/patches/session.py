"""Which hosts are patched in this process."""

from fastppo.errors import InputError
from fastppo.patches import deepspeed_chat, engine, imports, openrlhf, trl, verl, workers
from fastppo.patches.binding import Binding
from fastppo.patches.entries import Report
from fastppo.patches.switch import Options

HOSTS = {host.name: host for host in (trl.HOST, verl.HOST, openrlhf.HOST, deepspeed_chat.HOST)}
_bindings: dict[str, Binding] = {}


def _in_force() -> dict[str, Options]:
    return {name: binding.options for name, binding in _bindings.items()}


def _enforce(wanted: dict[str, Options]) -> None:
    for name in _bindings.keys() - wanted.keys():
        _bindings.pop(name).release()
    for name, options in wanted.items():
        if name in _bindings:
            _bindings[name].configure(options)
        else:
            _bindings[name] = Binding(HOSTS[name], options)
    workers.publish({HOSTS[name].package: vars(options) for name, options in wanted.items()})


def patch(*hosts: str, check: bool = False, faster_only: bool = True) -> Report:
    """Replaces the named trainers' functions, or all trainers', here and in later workers.

    Imports no trainer: a function is replaced now, or when its module loads. `check` also compares
    each function's first real calls with the original. With `faster_only`, both are timed on the
    first call of each kind, and the faster serves that kind.
    """
    for name in hosts:
        if name not in HOSTS:
            raise InputError(f"there are no patches for {name!r}; choose from {', '.join(HOSTS)}")
        if not imports.exists(HOSTS[name].package):
            raise InputError(
                f"{name} is not installed: `import {HOSTS[name].package}` would fail; "
                "install it, or call patch() with no name to patch whatever is there"
            )
    names = hosts or tuple(HOSTS)
    before = _in_force()
    _enforce(before | dict.fromkeys(names, Options(check, faster_only)))
    return Report([_bindings[name].entries for name in names], lambda: _enforce(before))


def unpatch() -> Report:
    """Restores every original. As a context manager, patches again on exit."""
    before = _in_force()
    entries = [binding.entries for binding in _bindings.values()]
    _enforce({})
    return Report(entries, lambda: _enforce(before))


def report() -> Report:
    """What is patched in this process, with its counts of calls."""
    before = _in_force()
    return Report([binding.entries for binding in _bindings.values()], lambda: _enforce(before))


def resume() -> None:
    """In a worker, patches what the process that started it had patched."""
    inherited = workers.inherited()
    names = {host.package: name for name, host in HOSTS.items()}
    _enforce({names[package]: Options(**options) for package, options in inherited.items()})
    engine.resume()
