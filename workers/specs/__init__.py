"""The specs with which the driver tells a worker what model to build."""
