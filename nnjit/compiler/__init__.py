"""From a graph to a plan.

graph --autodiff--> graph --copy for updates, flatten, place, fold, merge, fuse, lay out--> graph --plan memory--> plan
"""

from nnjit.compiler.autodiff import gradients
from nnjit.compiler.eager import vjp
from nnjit.compiler.engine import Engine, new_engine

__all__ = ["Engine", "gradients", "new_engine", "vjp"]
