"""Write the planned stores as parts, and then commit the manifest."""
