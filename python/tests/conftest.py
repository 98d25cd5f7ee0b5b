"""A test whose first argument is `rank` runs on every rank of the pool, once for each device."""

import inspect

import pytest
import torch
from ranks import Pool

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_only: has no meaning on the CPU")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        on_cpu = [] if metafunc.definition.get_closest_marker("gpu_only") else ["cpu"]
        metafunc.parametrize("device", [*on_cpu, pytest.param("cuda", marks=needs_gpu)])


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    assert not any(pool.stop(20)), "the ranks did not exit cleanly"


@pytest.fixture
def rank(pool, device):
    return pool, device


def pytest_pyfunc_call(pyfuncitem):
    names = list(inspect.signature(pyfuncitem.function).parameters)
    if names[:1] != ["rank"]:
        return None
    pool, device = pyfuncitem.funcargs["rank"]
    if failure := pool.run(pyfuncitem.function, device, {name: pyfuncitem.funcargs[name] for name in names[1:]}):
        pytest.fail(failure, pytrace=False)
    return True
