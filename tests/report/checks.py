"""Short forms of what reports say."""

import pytest


def found(report, *kinds):
    """(kind, ranks, phase) of each finding, or of those of the given kinds."""
    findings = [finding for finding in report["findings"] if finding["kind"] in kinds or not kinds]
    return [(finding["kind"], finding["ranks"], finding["phase"]) for finding in findings]


def about(cost):
    return pytest.approx(cost, rel=0.15)


def note(report, words):
    """The one note that has these words."""
    (text,) = [text for text in report["notes"] if words in text]
    return text
