"""How a model and its training are shown: as text, as HTML and as figures."""
