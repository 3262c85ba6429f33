"""A report of schema version 1 with every section filled. Later versions of qtool must read it."""

from pathlib import Path

from qtool.report.schema import Report

SAMPLE = Path(__file__).with_name("sample_report.json")


def sample_report():
    return Report.model_validate_json(SAMPLE.read_bytes())
