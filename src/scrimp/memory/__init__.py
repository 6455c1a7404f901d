"""Memory sizes, measurement, devices, scratch space and offload. Private."""
