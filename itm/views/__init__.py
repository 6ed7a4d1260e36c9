"""Presentation of results: tables, plots, the report and the search page."""
