"""Each pass maps a graph to a graph, so the reference interpreter can check it alone."""
