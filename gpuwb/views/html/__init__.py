"""The parts of every report."""
