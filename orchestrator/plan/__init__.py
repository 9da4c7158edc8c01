"""Turns a preset, a config file and flags into one validated plan."""
