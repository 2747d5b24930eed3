"""`hycore bench`: checks each operator, then times it beside its rivals and the card's roofline."""
