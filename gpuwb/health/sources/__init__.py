"""The live sources of health."""
