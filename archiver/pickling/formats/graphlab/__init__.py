"""Read the archives of GraphLab Create, SFrame and Turi Create, with none of them installed."""
