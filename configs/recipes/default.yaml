# For any surface, with no training: every detection is labeled `unclassified`.
# `millscan calibrate` fits the thresholds to your metal. docs/configuration.md lists all keys.
format: 1
method: adaptive
adaptive:
  # `false` is several times faster, but gives more false positives on shadows and texture.
  second_opinion: true
