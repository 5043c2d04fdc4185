"""`Model.draw`.

network --diagram.py--> cards and arrows --layout.py--> positions --painting.py--> figure
"""
