"""Tables, figures and progress bars, for a terminal or a notebook."""
