"""Rewards that need no model."""
