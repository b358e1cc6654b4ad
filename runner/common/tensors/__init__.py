"""Helpers on top of torch: devices, random streams, containers and private APIs."""
