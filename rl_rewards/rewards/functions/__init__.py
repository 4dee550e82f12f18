"""Rewards made of users' functions, as written for this package or for another trainer."""
