"""The kernel caches, in memory and on disk."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import run_python

from dnnjit.jit import disk

WORK = """
    ones = np.ones((9, 9), np.float32)
    assert (dj.matmul(ones, ones) == 9).all() and (dj.binary(ones, ones, "add") == 2).all()
    print(dj.cache_info().compiles)
"""


def test_plans_count_new_signatures_and_not_calls():
    code = """
        graph = dj.compile(lambda x: dj.softmax(x) + 1)
        for function in (dj.softmax, graph):
            for rows in (3, 3, 4, 3):
                function(np.ones((rows, 5), np.float32))
                print(dj.cache_info().plans)
    """
    assert run_python(code).split() == list("11223344")


def compiles(**variables):
    return int(run_python(WORK, **variables))


def test_a_second_process_compiles_nothing_unless_its_code_differs(tmp_path):
    first = compiles(DNNJIT_CACHE_DIR=tmp_path)
    entries = disk.entries(tmp_path / "kernels")
    assert len(entries) == first > 0
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "kernels", *entries])
    assert compiles(DNNJIT_CACHE_DIR=tmp_path) == 0
    other = WORK.replace("float32", "float64")
    assert int(run_python(other, DNNJIT_CACHE_DIR=tmp_path)) > 0


DAMAGE = {
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-100]),
    "empty": lambda path, other: path.write_bytes(b""),
    "one bit": lambda path, other: path.write_bytes(bytes(b ^ (i == 200) for i, b in enumerate(path.read_bytes()))),
    "another's contents": lambda path, other: path.write_bytes(other.read_bytes()),
    "writable by all": lambda path, other: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_repaired(tmp_path, damage):
    compiles(DNNJIT_CACHE_DIR=tmp_path)
    damage(*sorted(disk.entries(tmp_path / "kernels"), key=os.path.getsize)[:2])
    assert [compiles(DNNJIT_CACHE_DIR=tmp_path) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "prepare",
    [lambda home: None, lambda home: home.mkdir(0o500), lambda home: home.touch()],
    ids=["missing", "read-only", "a file"],
)
def test_any_home_will_do(tmp_path, prepare):
    prepare(tmp_path / "home")
    assert compiles(HOME=tmp_path / "home", XDG_CACHE_HOME=None, DNNJIT_CACHE_DIR=None) > 0


def test_the_disk_cache_can_be_turned_off(tmp_path):
    assert int(run_python("    dj.config(cache_dir=False)" + WORK, DNNJIT_CACHE_DIR=tmp_path)) > 0
    assert not list(tmp_path.iterdir())


def test_many_processes_fill_one_cache(tmp_path):
    with ThreadPoolExecutor(4) as executor:
        counts = list(executor.map(lambda _: compiles(DNNJIT_CACHE_DIR=tmp_path), range(4)))
    assert max(counts) <= len(list((tmp_path / "kernels").iterdir())) == compiles(DNNJIT_CACHE_DIR=tmp_path / "alone")
    assert compiles(DNNJIT_CACHE_DIR=tmp_path) == 0


def test_a_sweep_deletes_the_oldest_entries_and_nothing_else(tmp_path):
    names = ["notes.txt", "c" * 64, "a" * 64, "b" * 64]
    for age, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    disk.sweep(tmp_path, 250)
    assert {path.name for path in tmp_path.iterdir()} == set(names) - {"c" * 64}


@pytest.mark.parametrize("capacity", [0, 3])
def test_eviction_frees_the_code(capacity):
    code = """
        import gc
        from dnnjit.jit.llvm import Library
        gc.disable()
        for columns in [*range(17, 25)] * 2:
            ones = np.ones((3, columns), np.float32)
            assert np.allclose(dj.softmax(ones), 1 / columns)
        print(dj.cache_info().kernels, sum(type(item) is Library for item in gc.get_objects()))
    """
    kernels, libraries = map(int, run_python(code, DNNJIT_CACHE_CAPACITY=capacity).split())
    assert (kernels, libraries) == (capacity, capacity + 1)  # the runtime is a library too


def test_500_row_counts_cause_at_most_25_compilations(tmp_path):
    code = """
        x, w = np.ones((500, 256), np.float32), dj.pack(np.ones((256, 256), np.float32))
        assert all((dj.matmul(x[:rows], w) == 256).all() for rows in range(1, 501))
        print(dj.cache_info().compiles)
    """
    assert int(run_python(code, DNNJIT_CACHE_DIR=tmp_path)) <= 25


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts new mappings")
def test_kernels_load_when_the_free_addresses_are_gigabytes_apart():
    """A loader that maps each section alone would put one in the hole, and the next beyond the weights."""
    code = """
        import mmap
        x, w = np.ones((3, 1, 512), np.float32), np.zeros((1, 1, 512, 4, 512), np.float32)
        dj.eltwise(x, "relu")
        holes = [mmap.mmap(-1, 4096) for _ in range(2000)]
        weights = mmap.mmap(-1, 3 << 30, prot=0)
        pages = [mmap.mmap(-1, 4096) for _ in range(20000)]
        for hole, name in zip(holes[1::200], ["gelu_erf", "tanh", "exp", "logistic", "mish"]):
            hole.close()
            assert 0.7 < dj.eltwise(x, name).max() < 2.8
        holes[-2].close()
        assert not dj.rnn(x, w, w, cell="lstm")[0].any()  # its kernel calls the C library
    """
    run_python(code, DNNJIT_NUM_THREADS=2)
