import pytest

import nnjit as nj
from tests.nets import floats


@pytest.mark.parametrize("value", [1, 2, "yes"])
@pytest.mark.parametrize(
    "make",
    [
        lambda value: nj.Linear(3, bias=value),
        lambda value: nj.optim.SGD(momentum=0.9, nesterov=value),
        lambda value: nj.losses.CrossEntropy(from_logits=value),
    ],
    ids=["bias", "nesterov", "from_logits"],
)
def test_a_flag_refuses_all_but_true_and_false(make, value):
    with pytest.raises(nj.DataError, match="must be True or False"):
        make(value)


def test_verbose_takes_an_integer_but_no_text(capsys):
    model, x, y = nj.Model(nj.Linear(1), (4,), loss="mse", device="reference"), floats(2, 4), floats(2, 1)
    model.fit(x, y, verbose=0)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(nj.DataError, match="`verbose` must be True or False"):
        model.fit(x, y, verbose="no")
