"""Turn an object into a `Snapshot`, and write that. Every way of saving goes through here."""
