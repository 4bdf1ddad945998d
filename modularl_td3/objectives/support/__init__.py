"""What the equations run on: networks with other weights, stacked critics, checks, compiling."""
