"""What hosts and the driver send each other, and the limits on it."""
