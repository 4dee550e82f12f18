"""Proving a reward on this machine, before a long job."""
