"""The backend for scrimp's own architectures."""
