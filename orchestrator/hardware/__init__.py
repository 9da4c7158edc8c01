"""Device discovery and sensors for each vendor, and the table of peak rates."""
