"""Turns scored samples into new weights."""
