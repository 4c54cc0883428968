"""`python -m postrain doctor` runs the checks that a run starts with, and reports them on one page."""
