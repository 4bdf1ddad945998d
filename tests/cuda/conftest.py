# The search for doctests would import these, and with them Triton, which CPU builds lack.
collect_ignore = ["h100.py", "interpreter.py", "steps.py"]
