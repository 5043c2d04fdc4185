"""Host functions in graphs."""

import pickle
import traceback

import numba
import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.cpu.program import CpuProgram
from tests.checks import assert_close, gradcheck

X = np.array([0.5, -1, 2], np.float32)


def repeated(f, device, times=3):
    return nj.function(lambda x: nj.scan(lambda x, _: (f(x), None), x, length=times)[0], device)


def test_results_of_other_shapes_and_dtypes(device):
    def sort(x, count):
        order = np.argsort(x).astype(np.int32)
        return order[:count], x.astype(np.float64).max(), x.min() < 0

    lifted = nj.lift(sort, out=lambda x, count: (nj.Spec([2], int), nj.Spec((), x.dtype), nj.Spec((), bool)))
    for run in nj.function(lifted, device), lifted:
        for actual, expected in zip(run(X, 2), (np.array([1, 0]), np.float32(2), np.True_), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_it_may_keep_and_change_its_arguments(device):
    kept = []

    @nj.lift
    def doubled(x):
        kept.append(x)
        x *= 2
        return x

    np.testing.assert_array_equal(repeated(lambda x: doubled(x) + x, device)(X), 27 * X)
    np.testing.assert_array_equal(kept, [2 * X, 6 * X, 18 * X])


def test_only_impure_calls_run_for_nothing_and_only_in_the_chosen_branch(device):
    log = []
    note, pure = (nj.lift(lambda n: log.append(int(n)), out=(), pure=pure) for pure in (False, True))

    def program(flag):
        note(1), pure(-1), note(1)
        nj.cond(flag, lambda: note(2), lambda: note(3))
        nj.scan(lambda _, n: (None, note(n)), None, np.array([4, 5]))

    run = nj.function(program, device)
    assert not log
    assert run(True) is run(False) is None
    assert log == [1, 1, 2, 4, 5, 1, 1, 3, 4, 5]


def test_a_pullback_does_not_repeat_an_impure_call():
    factors = iter([2, 3, 5])
    draw = nj.lift(lambda: next(factors), out=nj.Spec((), "float32"), pure=False)
    y, pullback = nj.vjp(lambda x: nj.scan(lambda x, _: (x * draw(), None), x * draw(), length=2)[0], X, device="cpu")
    np.testing.assert_array_equal([y, *pullback(X)], [30 * X, 30 * X])


def test_an_exception_keeps_its_traceback_and_the_plan_works_afterwards(device):
    def fussy(x):
        if x[0] > 2:
            raise KeyError("too large")
        return x + 1

    run = repeated(nj.lift(fussy), device)
    with pytest.raises(KeyError, match="too large") as caught:
        run(X + 1)
    assert traceback.extract_tb(caught.tb)[-1].name == "fussy"
    np.testing.assert_array_equal(run(X - 1), X + 2)


def test_it_may_call_nnjit_and_even_its_own_caller():
    smaller = nj.lift(lambda n: factorial(n - 1))
    factorial = nj.function(lambda n: nj.cond(n > 0, lambda: n * smaller(n), lambda: 1), "cpu")
    assert factorial(6) == 720
    model = nj.Model(nj.Linear(3), (3,), device="cpu", seed=0)
    assert_close(repeated(nj.lift(model.predict), "cpu", 2)(X[None]), model.predict(model.predict(X[None])))


@pytest.mark.parametrize(
    ("function", "out", "message"),
    [
        (lambda x: x[:2], None, r"shape of the result of `odd` must be \(3,\), but it is \(2,\)"),
        (lambda x: 1.0, None, r"shape of the result of `odd` must be \(3,\), but it is \(\)"),
        (lambda x: None, None, "type of the result of `odd` must be an array, but it is NoneType"),
        (lambda x: x, nj.Spec([3], int), "dtype of the result of `odd` must be int64, but it is float32"),
        (lambda x: x, [nj.Spec([3], float)] * 2, "result of `odd` must be a tuple of 2"),
        (lambda x: (x, x[1:]), [nj.Spec([3], float)] * 2, "shape of result 1 of `odd`"),
    ],
)
def test_a_wrong_result_names_the_function(function, out, message):
    with pytest.raises(nj.ShapeError, match=message):
        nj.function(nj.lift(function, out, name="odd"), "cpu")(X)


@pytest.mark.parametrize("out", [(3,), nj.Spec([3], "complex64"), nj.Spec([-1], float), "float32"])
def test_a_bad_out_is_refused_at_once(out):
    with pytest.raises(nj.NnjitError, match=r"`out`|`shape`"):
        nj.lift(np.sin, out)


def test_a_gradient_for_several_arguments_and_results():
    def backward(x, count, y, first, second):
        return first * count + second * y, None, second * x

    lifted = nj.lift(lambda x, count, y: (x * count, x * y), out=lambda x, count, y: (x, y), grad=backward)
    gradcheck(lifted, X, 3, X + 1)


def test_no_gradient_says_how_to_give_one():
    with pytest.raises(nj.TraceError, match=r"no gradient for `sin`.*`grad=`"):
        nj.grad(lambda x: nj.lift(np.sin)(x).sum())(X)


@numba.njit
def stretch(x, count):
    if count < 0:
        raise ValueError("a negative count")
    x *= 2
    return x[:count], count


def stretching(count):
    return lambda x: nj.lift(stretch, out=lambda x, count: (x, count))(x, count)[0] + x


def test_a_jitted_function_is_called_without_python(monkeypatch):
    monkeypatch.setattr(CpuProgram, "call_python", lambda *_: pytest.fail("it returns to Python"))
    run = repeated(stretching(3), "cpu")
    np.testing.assert_array_equal(run(X), 27 * X)
    assert "native call" in str(run.explain(X))


def test_a_jitted_function_is_checked_too(device):
    run = nj.function(lambda x, count: stretching(count)(x), device)
    with pytest.raises(ValueError, match="a negative count"):
        run(X, -1)
    with pytest.raises(nj.ShapeError, match=r"shape of result 0 of `stretch` must be \(3,\), but it is \(2,\)"):
        run(X, 2)
    np.testing.assert_array_equal(run(X, 3), 3 * X)
    with pytest.raises(nj.ShapeError, match="dtype of result 0 of `stretch` must be int64"):
        nj.function(nj.lift(stretch, out=(nj.Spec([3], int), nj.Spec((), int))), device)(X, 3)
    with pytest.raises(nj.TraceError, match="Numba cannot compile `stretch`"):
        nj.function(nj.lift(stretch), device)(X)


@pytest.mark.full
def test_jitted_gradients_and_declared_signatures():
    cube = numba.njit("float32[:](float32[:], int64)")(lambda x, n: x * x * x)
    lifted = nj.lift(cube, grad=numba.njit(lambda x, n, cotangent: (3 * x * x * cotangent, None)))
    assert_close(nj.grad(nj.function(lambda x: lifted(x, 0).sum(), "cpu"))(X), 3 * X * X)
    with pytest.raises(nj.TraceError, match="`lambda`"):
        nj.function(lifted, "cpu")(X.astype(float), 0)


def refuse():
    raise KeyError("from Python")


@pytest.mark.full
def test_an_exception_from_python_within_a_jitted_function():
    @numba.njit
    def leaves(x):
        with numba.objmode():
            refuse()
        return x

    with pytest.raises(KeyError, match="from Python"):
        nj.function(nj.lift(leaves), "cpu")(X)


@nj.lift
def decorated(x):
    return x + 1


def test_a_lifted_function_pickles():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(nj.lift(np.negative)))(X), -X)


def test_a_declared_dtype_widens_as_an_argument_does():
    order = nj.function(nj.lift(np.argsort, out=nj.Spec(3, "int32")), "reference")(X)
    assert (order.dtype, order.tolist()) == (np.int64, np.argsort(X).tolist())


def test_a_masked_result_is_refused():
    with pytest.raises(nj.ShapeError, match="`lambda` must be an array, but it is MaskedArray"):
        nj.lift(lambda x: np.ma.masked_less(x, 0))(X)
