"""The built-in checks, one file for each subject.

facts.py says what a check is, and registry.py finds them. reading.py reads a host for all of them, and judging.py
applies their rules. `host_check/` does that for the `check` command, and family.py for a run.
"""
