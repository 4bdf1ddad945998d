def rows(text):
    """The rows of a printed table, with single spaces."""
    return [" ".join(line.split()) for line in text.splitlines() if line.startswith("Task")]
