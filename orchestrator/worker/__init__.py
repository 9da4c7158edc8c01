"""What runs on a node: one fresh process per device, the timing, and the telemetry."""
