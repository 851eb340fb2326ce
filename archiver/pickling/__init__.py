"""The pickle stream: writing it, reading it inert, deciding trust, and building objects."""
