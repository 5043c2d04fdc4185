"""Einstein summation, as a series of matrix products between pairs of operands."""

import itertools
import math
import numbers
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from nnjit.errors import ShapeError
from nnjit.graph import Value
from nnjit.graph.conditions import agree
from nnjit.graph.places import with_example_sizes, writes_ignored
from nnjit.graph.size import Length
from nnjit.graph.spec import broadcast_shapes
from nnjit.ops import reduce
from nnjit.ops.creation import astype, positions, promoted
from nnjit.ops.dispatch import apply_to_all, as_value, gives_view
from nnjit.ops.matrix_product import matmul
from nnjit.ops.shape import moveaxis, reshape, squeeze, transpose

Label: TypeAlias = str | int  # a letter; or for an axis of an ellipsis, its place from the end of that

LETTERS = string.ascii_uppercase + string.ascii_lowercase
TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"


class Term(NamedTuple):
    value: Value
    labels: list[Label]

    def lengths(self, labels: Sequence[Label]) -> list[Length]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[Label], shape: Sequence[Length]) -> Value:
        """The value with its axes in the order of `labels`, and then in `shape`."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return reshape(self.value if order == sorted(order) else transpose(self.value, order), shape)


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> Any:
    """The sum of products that `subscripts` describes, as `numpy.einsum`: "bhqd,bhkd->bhqk", "...ii" and so on.

    Whatever `optimize` says, operands are multiplied in pairs, each time the pair that has the smallest result.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists([subscripts, *operands])
    return apply_to_all("einsum", lambda *values: _einsum(subscripts, values), operands)


def _from_sublists(arguments: list[Any]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and the operands, from NumPy's other form: `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def text(sublist: Any) -> str:
        if isinstance(sublist, list | tuple | range) and all(
            each is Ellipsis or (isinstance(each, numbers.Integral) and each in range(len(LETTERS))) for each in sublist
        ):
            return "".join("..." if each is Ellipsis else LETTERS[each] for each in sublist)
        raise ShapeError("einsum expected subscripts and then operands, or each operand and then a list of integers.")

    output = f"->{text(arguments.pop())}" if len(arguments) % 2 else ""
    return ",".join(map(text, arguments[1::2])) + output, tuple(arguments[::2])


def _einsum(subscripts: str, values: Sequence[Value]) -> Value:
    inputs, output = _parsed(subscripts, [value.ndim for value in values])

    def compute(*values: Value) -> Value:
        values = tuple(map(as_value, values))
        with writes_ignored():
            terms = [_diagonal(Term(*pair)) for pair in zip(promoted(*values), inputs, strict=True)]
            return _contracted(terms, output, _lengths(subscripts, terms)).copy()

    is_view = len(inputs) == 1 and set(inputs[0]) == set(output) and output
    return (gives_view(None)(compute) if is_view else compute)(*values)


def _parsed(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(TERM, text) for text in (*texts, right)):
        raise ShapeError(f"einsum expected letters and at most one '...' for each array, but got {subscripts!r}.")
    if len(texts) != len(ranks):
        raise ShapeError(f"einsum got {len(ranks)} operands, but {subscripts!r} describes {len(texts)}.")
    unnamed = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    for text, rank, count in zip(texts, ranks, unnamed, strict=True):
        if count < 0 or (count and "..." not in text):
            raise ShapeError(f"einsum got an operand of {rank} axes for {text!r} in {subscripts!r}.")
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    output = _labels(right, max(unnamed))
    if len(set(output)) < len(output) or not counts.keys() >= set(right) - {"."}:
        raise ShapeError(f"The letters after '->' in {subscripts!r} must differ, and each must be an operand's.")
    if max(unnamed) and "..." not in right:
        raise ShapeError(f"The operands of {subscripts!r} have axes for '...', so its result needs a '...' too.")
    return list(map(_labels, texts, unnamed)), output


def _labels(text: str, unnamed: int) -> list[Label]:
    before, dots, after = text.partition("...")
    return [*before, *range(-unnamed if dots else 0, 0), *after]


def _diagonal(term: Term) -> Term:
    """The term with one axis for each label."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            axes = [axis for axis, each in enumerate(term.labels) if each == label]
            length, *others = lengths = [term.value.shape[axis] for axis in axes]
            if not all(agree(length, other) for other in others):
                raise ShapeError(f"einsum takes a diagonal for {label!r}, but its axes have the lengths {lengths}.")
            diagonal = moveaxis(term.value, axes, range(-count, 0))[(..., *[positions(length)] * count)]
            term = Term(diagonal, [*(each for each in term.labels if each != label), label])
    return term


def _lengths(subscripts: str, terms: Sequence[Term]) -> dict[Label, Length]:
    """The length that each label has, once those of 1 are broadcast."""
    lengths = {}
    for label in dict.fromkeys(label for term in terms for label in term.labels):
        try:
            [lengths[label]] = broadcast_shapes(*(tuple(t.lengths([label])) for t in terms if label in t.labels))
        except ShapeError:
            name, shapes = label if isinstance(label, str) else "...", [term.value.shape for term in terms]
            raise ShapeError(f"The lengths for {name!r} in {subscripts!r} differ, among the shapes {shapes}.") from None
    return lengths


def _contracted(terms: list[Term], output: list[Label], lengths: dict[Label, Length]) -> Value:
    def needed_beyond(*places: int) -> set[Label]:
        return set(output).union(*(term.labels for place, term in enumerate(terms) if place not in places))

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """The size of the pair's product, and then the work of it."""
        labels = {label for place in pair for label in terms[place].labels}
        size, work = (math.prod(lengths[label] for label in each) for each in (labels & needed_beyond(*pair), labels))
        return with_example_sizes((size, work))

    terms = [_without_broadcast_axes(term, lengths) for term in terms]
    terms = [_summed(term, needed_beyond(place)) for place, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        kept = needed_beyond(first, second)
        terms[first] = _product(terms[first], terms.pop(second), kept)
    return terms[0].arranged(output, terms[0].lengths(output))


def _without_broadcast_axes(term: Term, lengths: dict[Label, Length]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if term.value.shape[axis] == 1 != lengths[label]]
    return Term(squeeze(term.value, axes), [label for axis, label in enumerate(term.labels) if axis not in axes])


def _summed(term: Term, kept: Collection[Label]) -> Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in kept]):
        return term
    total = astype(reduce.sum(term.value, axes), term.value.dtype)
    return Term(total, [label for label in term.labels if label in kept])


def _product(a: Term, b: Term, kept: Collection[Label]) -> Term:
    """a times b, summed over the labels that they share and that are not `kept`."""
    shared = [label for label in a.labels if label in b.labels]
    stack, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    if not inner or not (rows or columns):  # matrices this thin gain nothing from the matrix product
        labels = [*a.labels, *columns]
        shapes = ([t.lengths([label])[0] if label in t.labels else 1 for label in labels] for t in (a, b))
        return _summed(Term(a.arranged(labels, next(shapes)) * b.arranged(labels, next(shapes)), labels), kept)
    # Without a stack, a's other axes stay apart: the product is then a linear layer, which keeps a batch first.
    height = [math.prod(a.lengths(rows))] if stack else a.lengths(rows)
    left = a.arranged([*stack, *rows, *inner], [*a.lengths(stack), *height, math.prod(a.lengths(inner))])
    matrix = math.prod(b.lengths(inner)), math.prod(b.lengths(columns))
    right = b.arranged([*stack, *inner, *columns], [*b.lengths(stack), *matrix])
    shape = (*a.lengths([*stack, *rows]), *b.lengths(columns))
    return Term(reshape(matmul(left, right), shape), [*stack, *rows, *columns])
