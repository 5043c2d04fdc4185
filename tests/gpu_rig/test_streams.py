"""The stand-in driver orders streams as CUDA's documentation says, and no more than that."""

import numpy as np
import pytest

from nnjit.errors import DeviceError
from tests.foreign_arrays import PER_THREAD_STREAM, GpuArray, driver, new_stream

pytestmark = pytest.mark.usefixtures("rig")  # a card may run work that nothing waits for

STREAMS = {
    "legacy": lambda: 0,
    "per-thread": lambda: PER_THREAD_STREAM,
    "blocking": lambda: new_stream(blocking=True),
    "non-blocking": new_stream,
}


@pytest.fixture
def arrays():
    return [GpuArray(np.float32([n])) for n in range(3)]


@pytest.mark.parametrize("writer", STREAMS)
@pytest.mark.parametrize("reader", STREAMS)
def test_only_the_legacy_stream_orders_itself_and_only_with_blocking_ones(arrays, writer, reader):
    writing, reading = STREAMS[writer](), STREAMS[reader]()
    arrays[0].queue_copy(arrays[1], writing)
    kinds = {writer, reader}
    assert arrays[0].seen_from(reading) == (writing == reading or ("legacy" in kinds and "non-blocking" not in kinds))
    assert arrays[0].seen_from(writing) == 1


def test_a_wait_is_for_what_its_event_held_at_the_time(arrays):
    writing, reading, event = new_stream(), new_stream(), driver("cuEventCreate", 0)
    driver("cuStreamWaitEvent", reading, event, 0)  # an event starts out empty
    arrays[0].queue_copy(arrays[1], writing)
    driver("cuEventRecord", event, writing)
    assert arrays[0].seen_from(reading) == 0
    driver("cuStreamWaitEvent", reading, event, 0)
    arrays[0].queue_copy(arrays[2], writing)
    driver("cuEventRecord", event, writing)
    assert arrays[0].seen_from(reading) == 1
    for query, handle in ("cuEventQuery", event), ("cuStreamQuery", writing):
        with pytest.raises(DeviceError, match="NOT_READY"):
            driver(query, handle)
    assert arrays[0].seen_from(writing) == 2
    driver("cuEventQuery", event)
    driver("cuStreamQuery", writing)


def test_another_gpus_event_can_be_waited_for_but_not_recorded():
    stream, event = new_stream(), driver("cuEventCreate", 0, device="cuda:1")
    driver("cuStreamWaitEvent", stream, event, 0)
    with pytest.raises(DeviceError, match="another context"):
        driver("cuEventRecord", event, stream)
