"""Rewards served over HTTP, and the one client that calls them."""
