"""Importing this module registers the built-in tasks with Gymnasium, for use outside glueq.

`import glueq` cannot do it, since it imports nothing as heavy as Gymnasium.
"""

from glueq.environment.tasks import register as _register

_register()
