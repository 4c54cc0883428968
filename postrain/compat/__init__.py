"""Every patch of a dependency, each with its reason. `tests/compat` fails when a dependency changes under one."""
