"""Any reward as an HTTP service."""
