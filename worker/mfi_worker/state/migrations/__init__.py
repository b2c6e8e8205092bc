"""One module per earlier state format: its structs, and their conversion to the next format."""
