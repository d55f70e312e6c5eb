"""The SYCL engine, where dpctl and a driver are installed."""

import numpy as np
import pytest

import dnnjit as dj

dpctl = pytest.importorskip("dpctl", reason="the SYCL engine needs dpctl")
program = pytest.importorskip("dpctl.program")


@pytest.fixture
def stream():
    """On a new queue that is out of order, as dpnp's are."""
    try:
        engine = dj.Engine("sycl")
    except dj.Unimplemented as error:
        pytest.skip(str(error))
    return dj.Stream(engine, dpctl.SyclQueue(dj.Stream(engine).queue.sycl_device))


def test_the_owner_of_a_queue_cannot_overtake_a_call(stream):
    x = np.ones(1 << 22, np.float32)
    memory, seen = dj.Memory(dj.Desc(x.shape, "f32"), engine=stream.engine), np.empty_like(x)
    usm = dpctl.memory.as_usm_memory(memory.buffer)
    dj.reorder(x, out=memory)
    np.asarray(memory)
    with stream:
        for _ in range(10):
            dj.eltwise(memory, "linear", 2, 0, out=memory)
    stream.queue.memcpy(seen.view(np.uint8), usm, seen.nbytes)
    assert (seen == 2**10).all()


def test_a_device_without_exact_division_still_builds(stream, monkeypatch):
    create = program.create_program_from_source

    def without_options(queue, text, options=""):
        if options:
            raise program.SyclProgramCompilationError
        return create(queue, text)

    monkeypatch.setattr(program, "create_program_from_source", without_options)
    with stream:
        np.testing.assert_array_equal(dj.eltwise(np.float32([-1, 2]), "relu"), [0, 2])
    with pytest.raises(dj.Unimplemented, match="could not build a kernel"):
        stream._device.build("this is no program")
