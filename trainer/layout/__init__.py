"""Derives resource pools and parallel layouts from the config, and checks them."""
