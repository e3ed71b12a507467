"""The report as one web page."""

from html import escape

from tosaic.report.figures import Report


def as_page(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{escape(str(report))}</pre>"


def as_notebook_cell(report: Report) -> str:
    return f"<pre>{escape(str(report))}</pre>"
