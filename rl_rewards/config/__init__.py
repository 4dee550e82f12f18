"""Rewards from YAML and JSON files."""
