"""Variables, and the executor that traces, plans and runs any function over them."""
