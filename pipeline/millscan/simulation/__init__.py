"""Simulated milled aluminum ingots with known defects, for the demo, training and tests."""
