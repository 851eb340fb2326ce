"""Tables inside archives."""
