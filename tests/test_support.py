"""The guards and comparisons that the other tests rely on do catch what they should."""

import signal
from pathlib import Path

import numpy as np
import pytest
from support.arrays import Layout, written
from support.checks import assert_close
from support.processes import run_python


@pytest.mark.parametrize("step", [1, -1])
def test_reading_one_element_too_many_ends_the_process(step):
    code = f"""
        import ctypes, resource
        from support.arrays import Layout, normal
        x = normal(5, layout=Layout(steps=({step},)))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not os.fork():
            ctypes.c_float.from_address(x.ctypes.data + 5 * x.strides[0]).value
            os._exit(0)
        print(os.WTERMSIG(os.wait()[1]))
    """
    assert int(run_python(code, PYTHONPATH=Path(__file__).parent)) in (signal.SIGSEGV, signal.SIGBUS)


def test_a_write_between_elements_is_caught():
    def careless(out):
        np.lib.stride_tricks.as_strided(out, (2,), (4,))[:] = 0
        return out

    with pytest.raises(AssertionError, match="outside the result"):
        written(careless, (3,), layout=Layout(steps=(2,)))


@pytest.mark.parametrize(("got", "want"), [(1.000002, 1), (np.nan, 1), (1, np.nan), (np.inf, -np.inf), (1e-30, 0)])
def test_a_wrong_value_is_caught(got, want):
    with pytest.raises(AssertionError):
        assert_close(np.float32([got]), [want])
