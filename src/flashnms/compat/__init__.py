"""Other libraries' NMS functions, with their names, arguments and results."""
