"""Training of the segmentation network that `millscan.finders.learnt` uses."""
