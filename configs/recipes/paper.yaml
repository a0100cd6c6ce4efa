# The ingot paper's extraction and merging methods. Add a classifier with --model.
# These values are frozen: they are the baseline against which other recipes are measured.
format: 1
shrink: 2
method: paper
extract:
  # Values published in the paper.
  sigmas: 5
  max_iterations: 5
  stop_change: 6
  gradient_window_px: 25
  dog_window_px: 45
  # Values that the paper omits. docs/method.md explains how they were selected.
  dog_threshold: 26
  dilate_px: 5
  min_marked_px: 6
merge:
  max_distance_px: 150
  # The paper gives a threshold of 1 and a 3-sigma value of 0.082, with no scale. We use the latter.
  max_difference: 0.082
