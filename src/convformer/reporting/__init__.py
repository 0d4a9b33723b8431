"""Tables, statistics, figures and an HTML page from stored runs."""
