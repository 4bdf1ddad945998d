"""What is remembered, and how it is drawn: n-step returns, priorities and extra memories."""
