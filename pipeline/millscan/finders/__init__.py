"""The components that propose or label defects, in three roles.

- Rule-based proposals: `paper`, `adaptive` and `damage`.
- Network proposals: `detector`, and `learnt`, which is built on `segmentation`.
- Post-processing, in `postprocessing`: the memory bank, the classifier and the applicability
  domain.

`base` defines the interfaces, and `ensemble` combines the finders of a recipe.
"""
