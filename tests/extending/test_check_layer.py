"""`check_layer` passes sound layers, and catches the faults that it is for."""

import numpy as np
import pytest

import nnjit as nj
from tests.checks import check_layer
from tests.extending.test_testing import Triple


class Twins(nj.Module):
    def __init__(self):
        self.first = self.second = nj.Linear(3)
        self.table = nj.Embedding(7, 3)

    def forward(self, x, index):
        return self.first(x) - self.table(index), self.second(x)


class Scaled(nj.Module):
    """The fault is in the gradient of a weight that starts at zero."""

    def __init__(self, fault):
        self.fault = fault

    def forward(self, x):
        tripled = Triple(self.fault)(self.parameter("shift", x.shape[1:], np.zeros(x.shape[1:])))
        return x - tripled * tripled


def test_a_net_that_differs_in_training(device):
    check_layer(nj.Sequential(nj.Linear(6), nj.BatchNorm(), nj.Tanh(), nj.Dropout(0.5)), (4,), device)


def test_several_inputs_and_outputs_with_integers_and_shared_weights():
    x = [np.random.default_rng(0).standard_normal((3, 4)), [6, 0, 6]]
    check_layer(Twins(), [(4,), ()], "cpu", x=x)


def test_a_sound_layer_with_an_op_of_its_own():
    check_layer(Scaled("none"), (4,), "cpu")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Scaled("gradient"), "Scaled in training: the gradient of shift: it gives a slope"),
        (Scaled("inexact"), "Scaled in training on cpu, output 0"),
        (Scaled("backward"), "Scaled in training on cpu, the gradient of shift"),
        (lambda x: x - nj.ops.mean(x), "a batch against its rows"),
    ],
)
def test_a_planted_fault_is_caught(layer, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(layer, (4,), "cpu")
