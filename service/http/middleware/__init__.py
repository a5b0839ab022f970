"""What stands between the socket and a route: keys, limits, logs and errors."""
