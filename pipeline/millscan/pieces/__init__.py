"""Aggregation of camera frames into pieces, each with one map, one defect list and one verdict.

Positions are in line units: millimeters, or pixels on a line with no scale. x runs across the line,
and y along it from the top of a piece's first frame. All state is plain data that a commit stores.
"""
