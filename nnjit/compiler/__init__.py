"""From a graph to a plan.

graph --order assignments, flatten, place, fold, merge, fuse, lay out--> graph --plan memory--> plan
"""

from nnjit.compiler.eager import vjp
from nnjit.compiler.engine import Engine, new_engine

__all__ = ["Engine", "new_engine", "vjp"]
