"""Stand-ins for the hardware and the closed libraries beneath gpuwb, CuPy and the NVML binding."""
