"""Fleetmark: measures every device of a Ray cluster, stores the measurements, and judges them."""
