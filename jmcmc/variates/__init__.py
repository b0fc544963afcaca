"""Direct sampling and Monte Carlo integration."""
