"""The release workflow, which only GitHub can run."""

import re

import pytest

from tests.deploy.tools import ROOT, run

WORKFLOW = ROOT / ".github" / "workflows" / "release.yml"


@pytest.mark.slow
def test_actionlint_finds_nothing():
    assert run("actionlint", WORKFLOW) == ""


def test_its_make_targets_exist():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    called = set(re.findall(r"\bmake ([a-z-]+)", WORKFLOW.read_text()))
    assert {"test-wheel", "test-package", "image"} <= called <= set(targets)
