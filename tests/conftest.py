"""What keeps a run short: the order of the files, which of them share a worker, and cheap garbage collections."""

import gc
import os

import pytest

# torch's threads would otherwise spin after each operation, on cores that the other worker's ranks need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(20_000)

# These import the frameworks, or start the fork server that has them. One worker runs them all, and pays for it once.
WITH_FRAMEWORKS = (
    "test_deepspeed",
    "test_frameworks",
    "test_finetune",
    "test_compat_frameworks",
    "test_released_check",
)
# A worker that began one of these last would finish long after the other.
LONGEST_FIRST = (*WITH_FRAMEWORKS, "test_matrix", "test_check", "test_packaging", "test_recovery", "test_step_on_ranks")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        return next(
            (at for at, start in enumerate(LONGEST_FIRST) if item.path.name.startswith(start)), len(LONGEST_FIRST)
        )

    items.sort(key=place)
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        # The tests of a file stay together, since they often share ranks.
        group = "frameworks" if item.path.name.startswith(WITH_FRAMEWORKS) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_call():
    """Every retry collects garbage, and would walk all that has been imported or cached."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # At exit, Triton warns of each object that is left.
