"""Targets, supports, staging and the pytree helpers that everything else builds on."""
