"""Bridges to NumPyro, BlackJAX, ArviZ and Matplotlib. Each is imported when it is first used."""
