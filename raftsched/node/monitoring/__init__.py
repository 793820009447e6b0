"""What a node measures, and the forecast and alerts that are made of it."""
