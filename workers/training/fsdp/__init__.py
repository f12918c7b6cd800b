"""The FSDP2 training backend."""
