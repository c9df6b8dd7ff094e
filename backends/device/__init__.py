"""Array operations for each kind of device, behind one interface."""
