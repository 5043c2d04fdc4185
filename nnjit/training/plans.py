"""Running a task on one batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.engine import Runnable
from nnjit.compiler.shelf import Shelf
from nnjit.graph import Graph, placeholder
from nnjit.training.columns import Column, Form
from nnjit.training.examples import Examples
from nnjit.training.state import State
from nnjit.training.tasks import Task


class Prepared(NamedTuple):
    plan: Runnable
    results: list[Any]  # the key of each output


def task_graph(state: State, task: Task, forms: Examples[Form], rows: int) -> tuple[Graph, list[Any]]:
    """The graph of `task` for a batch that the caller passes in, and the key of each output."""
    parts = zip(forms.flat, task.rows_taken(forms, rows), strict=True)
    inputs = [placeholder(form.arriving.with_shape((len(taken), *form.row.shape))) for form, taken in parts]
    work = task.work(state, forms.filled(list(map(Form.adapt, forms.flat, inputs))))
    return Graph(inputs, work.results.values(), work.effects), list(work.results)


def prepare(state: State, task: Task, forms: Examples[Form], rows: int) -> Prepared:
    graph, results = task_graph(state, task, forms, rows)
    return Prepared(state.engine.plan(graph), results)


def run_once(
    state: State, shelf: Shelf, task: Task, examples: Examples[Column], rows: slice = slice(None)
) -> dict[Any, np.ndarray]:
    arrays = [column.take(rows) for column in examples.flat]
    key = (task, examples.map(lambda column: column.form), len(arrays[0]))
    prepared = shelf.take(key, lambda: prepare(state, *key))
    outputs = prepared.plan(*arrays)
    shelf.put_back(key, prepared)
    return dict(zip(prepared.results, outputs, strict=True))
