"""Strikes at a chosen moment of a run."""

import itertools


def before_call(monkeypatch, owner, name, number, action):
    """Runs `action` on the instance before the method's `number`th call."""
    real = getattr(owner, name)
    calls = itertools.count(1)

    def watched(self, *args):
        if next(calls) == number:
            action(self)
        return real(self, *args)

    monkeypatch.setattr(owner, name, watched)
