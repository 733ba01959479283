"""The everyday API: networks and streams."""
