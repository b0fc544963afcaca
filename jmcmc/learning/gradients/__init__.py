"""Expectations with derivatives, and the searches that say when those are valid."""
