"""Graphs: immutable nodes over typed values."""

from nnjit.graph.graph import Graph
from nnjit.graph.node import Node, Scope, Value, current_scope, scope
from nnjit.graph.op import Op
from nnjit.graph.size import BATCH, Size
from nnjit.graph.sources import Commit, Constant, Input, Ref, constant, placeholder
from nnjit.graph.spec import Layout, Spec

__all__ = [
    "BATCH",
    "Commit",
    "Constant",
    "Graph",
    "Input",
    "Layout",
    "Node",
    "Op",
    "Ref",
    "Scope",
    "Size",
    "Spec",
    "Value",
    "constant",
    "current_scope",
    "placeholder",
    "scope",
]
