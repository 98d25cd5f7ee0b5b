"""A test whose first argument is `rank` runs on every rank of the pool, once for each device.

A test or a parameter marked `tier("full")` or `tier("long")` runs only if SHUNTER_TEST_TIER names that tier or a
later one.
"""

import inspect
import os

import pytest
import torch
from ranks import Pool

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
TIERS = ["quick", "full", "long"]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_only: has no meaning on the CPU")
    config.addinivalue_line("markers", "tier(name): runs from the full or the long tier on")


def pytest_collection_modifyitems(items):
    current = os.environ.get("SHUNTER_TEST_TIER") or "quick"
    if current not in TIERS:
        raise pytest.UsageError(f"SHUNTER_TEST_TIER is {current!r}, but must be one of {TIERS}")
    for item in items:
        tier = max((mark.args[0] for mark in item.iter_markers("tier")), key=TIERS.index, default="quick")
        if TIERS.index(tier) > TIERS.index(current):
            item.add_marker(pytest.mark.skip(reason=f"runs in the {tier} tier: make test-{tier}"))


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
