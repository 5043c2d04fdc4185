import gc

import numpy as np
import pytest

import nnjit as nj
from nnjit.backends.devices import open_device
from tests import gpu_rig
from tests.nets import assert_near, assert_same, blobs, cnn, mlp, stateful

(X, Y), _ = nj.datasets.digits()


def digit_model(net, device, **options):
    options = {"optimizer": nj.optim.SGD(0.1, momentum=0.9), "metrics": ["accuracy"], "seed": 0} | options
    return nj.Model(net, (1, 8, 8), loss="cross_entropy", device=device, **options)


def on_gpu(array):
    gpu = open_device("cuda")
    resident = gpu.empty(array.shape, array.dtype)
    gpu.write(resident, array)
    return resident


@pytest.mark.parametrize(("conv", "head"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_split_net_trains_to_the_weights_of_an_all_cpu_one(cuda, conv, head):
    optimizer = nj.optim.SGD(0.1, momentum=0.9, clip_norm=0.5)
    split, whole = (
        digit_model(cnn(conv, head), "cpu", optimizer=optimizer),
        digit_model(cnn(), "cpu", optimizer=optimizer),
    )
    assert split.placement == {"0.0": conv, "0.1": conv, "0.2": conv, "1.0": head, "1.1": head}
    histories = [model.fit(X[:100], Y[:100], epochs=2, validation_split=0.1, verbose=False) for model in (split, whole)]
    assert_near(*histories)
    assert_near(split.state_dict(), whole.state_dict())


def test_only_a_change_of_device_costs_a_transfer(cuda):
    assert "Transfers: 0." in digit_model(cnn(), cuda).explain()
    assert "Transfers: 0." in digit_model(cnn("cpu", "cpu"), cuda).explain()
    assert "Transfers: 1." in nj.Model(cnn(cuda, "cpu"), (1, 8, 8)).explain()


def test_a_cnn_on_the_gpu_tracks_the_cpus_loss_curve(cuda):
    models = [digit_model(cnn(), device, optimizer=nj.optim.Adam(0.02)) for device in (cuda, "cpu")]
    gpu, cpu = (model.fit(X, Y, epochs=2, batch_size=64, verbose=False) for model in models)
    np.testing.assert_allclose(gpu.steps, cpu.steps, rtol=1e-3)
    assert gpu["accuracy"][-1] > 0.7


def test_a_step_is_one_replay_and_nothing_else(rig, monkeypatch):
    monkeypatch.setattr("nnjit.training.feed.CHUNK_SECONDS", 1e9)  # the emulator is slow
    model, counts = digit_model(cnn(), "cuda"), {}
    model.fit(X[:256], Y[:256], batch_size=4, verbose=False)
    for batches in 40, 60:
        gc.collect()
        with rig.counting() as counts[batches]:
            model.fit(X[: 4 * batches], Y[: 4 * batches], batch_size=4, verbose=False)
        assert counts[batches]["replays"] == batches
        assert counts[batches]["allocations"] == counts[batches]["graphs"] == 0
    assert set(counts[60] - counts[40]) == {"replays", "kernels"}


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 0.01), ("bf16", 0.05)])
def test_tensor_cores_train_almost_alike(cuda, precision, tolerance):
    rounded, exact = digit_model(cnn(), cuda, precision=precision), digit_model(cnn(), "cpu")
    assert "tensor_core_product" in rounded.explain()
    curves = [model.fit(X[:160], Y[:160], verbose=False).steps for model in (rounded, exact)]
    assert 0 < np.abs(np.subtract(*curves)).max() < tolerance


def test_data_that_does_not_fit_is_streamed(rig, monkeypatch):
    (x, y), streamed, resident = blobs(200), mlp(device="cuda"), mlp(device="cuda")
    resident.fit(x, y, verbose=False)
    monkeypatch.setattr(open_device("cuda"), "free_bytes", lambda: 1000)
    streamed.fit(x, y, verbose=False)
    assert_same(streamed.state_dict(), resident.state_dict())


def test_gpu_arrays_skip_the_host(rig, monkeypatch):
    (x, y), model, twin = blobs(2000), mlp(device="cuda"), mlp(device="cuda")
    twin.fit(x, y, batch_size=500, verbose=False)
    resident, context, sizes = (on_gpu(x), on_gpu(y.astype(np.int32))), open_device("cuda").context, []
    download = context.download
    monkeypatch.setattr(context, "download", lambda target, at: sizes.append(target.size) or download(target, at))
    model.fit(*resident, batch_size=500, verbose=False)
    assert model.evaluate(*resident) == twin.evaluate(x, y)
    assert max(sizes) < 100
    np.testing.assert_array_equal(model.predict(resident[0]), twin.predict(x))


@pytest.mark.parametrize("lies_on_the_card", [False, True])
def test_a_second_fit_on_large_data_keeps_its_plans_and_none_of_the_data(rig, monkeypatch, lies_on_the_card):
    monkeypatch.setattr("nnjit.training.feed.SMALL_BYTES", 200)
    model, twin, gpu = mlp(device="cuda"), mlp(), open_device("cuda")
    for seed in range(3):
        data = blobs(4000, seed)
        twin.fit(*data, batch_size=1000, validation_data=data, verbose=False)
        gc.collect()
        free, given = gpu.free_bytes(), tuple(map(on_gpu, data)) if lies_on_the_card else data
        with rig.counting() as counts:
            model.fit(*given, batch_size=1000, validation_data=given, verbose=False)
        del given
        gc.collect()
        assert not seed or (counts["graphs"], gpu.free_bytes()) == (0, free)
        assert_near(model.history, twin.history)


def test_gpu_arrays_are_checked_and_a_cpu_model_takes_them_too(cuda):
    x, y = blobs()
    np.testing.assert_array_equal(mlp().predict(on_gpu(x)), mlp().predict(x))
    with pytest.raises(nj.DataError, match="value 3 in row"):
        mlp(device=cuda).train_step(on_gpu(x), on_gpu(y.astype(np.int32) + 1))
    x[41, 2] = np.inf
    with pytest.raises(nj.DataError, match="inf in row 41, column 2"):
        mlp(device=cuda).predict(on_gpu(x))


def test_the_model_survives_running_out_of_memory(rig):
    model, twin = mlp(device="cuda"), mlp(device="cuda")
    gc.collect()
    with rig.configured(memory_limit=1000), pytest.raises(nj.DeviceError, match=r"\d+ bytes"):
        model.train_step(*blobs(5000))
    assert model.train_step(*blobs()) == twin.train_step(*blobs())
    assert_same(model.state_dict(), twin.state_dict())


def test_moving_keeps_all_state_and_overrides_the_layers_devices(cuda):
    moved, stayed = stateful(), stateful()
    for model in moved, stayed:
        model.fit(*blobs(), verbose=False)
    assert moved.to(cuda) is moved
    assert set(moved.placement.values()) == {cuda}
    assert moved.to("cpu").train_step(*blobs()) == stayed.train_step(*blobs())
    assert_same(moved.state_dict(), stayed.state_dict())
    assert set(digit_model(cnn(cuda), "cpu").to("cpu").placement.values()) == {"cpu"}
    assert set(digit_model(cnn(cuda), "reference").placement.values()) == {"reference"}
    with pytest.raises(nj.DeviceError):
        moved.to("cuda:9")
    assert moved.train_step(*blobs()) == stayed.train_step(*blobs())


def test_without_a_gpu(cuda, tmp_path):
    digit_model(cnn(cuda), "cpu").save(tmp_path / "pinned")
    code = f"""
import pytest, nnjit as nj
for make in lambda: nj.Model(nj.Linear(2), (2,), device="cuda"), lambda: nj.Model(nj.Linear(2, device="cuda"), (2,)):
    with pytest.raises(nj.DeviceError, match="[Ii]nstall|no GPU"):
        make()
with pytest.warns(UserWarning, match="'cuda' is now placed automatically"):
    model = nj.load({str(tmp_path / "pinned")!r})
print(set(model.placement.values()), model.explain())
"""
    shown = gpu_rig.run_python(code, rig=False, CUDA_VISIBLE_DEVICES="")
    assert shown.startswith("{'cpu'}")
    assert "device='auto' chose the CPU" in shown
