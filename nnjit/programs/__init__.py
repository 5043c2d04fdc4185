"""Compiled functions, their gradients and their epoch loop; control flow; host functions."""

from nnjit.programs.control import cond, scan, while_loop
from nnjit.programs.differentiation import grad, gradients, value_and_grad
from nnjit.programs.functions import function
from nnjit.programs.host import foreign, lift
from nnjit.programs.step_trainer import fit

__all__ = ["cond", "fit", "foreign", "function", "grad", "gradients", "lift", "scan", "value_and_grad", "while_loop"]
