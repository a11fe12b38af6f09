"""The manual's list of other servers' faults keeps up with the tests."""

import re

from support import ROOT


def test_every_listed_fault_has_the_test_that_it_names():
    rows = re.findall(
        r"^\|.*\|\[`(\w+)`\]\(\.\./(\S+)\)\|$", (ROOT / "docs/failure-modes.md").read_text(), re.M
    )
    assert len(rows) >= 47
    assert [name for name, path in rows if not re.search(rf"\b{name}\b", (ROOT / path).read_text())] == []
