"""A pytest plugin that notes each result as it comes, in the file TEST_RESULTS, so that a run can be cut short."""

import json
import os

import pytest


def _note(test, outcome, seconds=0.0, why=""):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["TEST_RESULTS"], "a", encoding="utf-8") as file:
            print(json.dumps([test, outcome, seconds, why]), file=file)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    for test in ids:
        _note(test, "not reached")


def pytest_runtest_logstart(nodeid):
    _note(nodeid, "cut short")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _note_report(report)


def pytest_collectreport(report):
    if not report.passed:
        _note_report(report)


def _note_report(report):
    why = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext
    _note(report.nodeid, report.outcome, getattr(report, "duration", 0.0), why)
