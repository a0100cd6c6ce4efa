"""Column indices of a component table: a plain float32 array, so that compiled loops can use it.

Each row is a component (the output of one search) or a region (a group of merged components).
"""

X0, Y0, X1, Y1, POLARITY, STRENGTH, CONTRAST, INTEGRATED_CONTRAST, KIND, SCALE = range(10)
"""`POLARITY` is -1 for dark and 1 for bright. `CONTRAST` is a fraction of the local illumination,
and `INTEGRATED_CONTRAST` is `CONTRAST` times the area in working pixels.
"""
KIND_STRENGTHS_START = 10
"""The first of the columns that hold the strength from each kind of search, dark and then bright.

They follow `config.adaptive.CANDIDATE_KINDS`, each of which has its own threshold.
"""
COLUMN_COUNT = 19

SNR, MEAN_RESPONSE, POINT_COUNT, SHARPNESS = range(5, 9)
"""The features that occupy the columns `STRENGTH` to `KIND` until a component is scored: its
response divided by the texture noise, its mean response, its number of pixels (bands, for a line),
and the sharpness of its boundary, from 0 to 1.
"""

KIND_SPOT, KIND_LINE, KIND_PATCH, KIND_CLUSTER, KIND_EDGE = range(5)
"""The values of the `KIND` column. Clusters come from the merge stage, and not from a search."""
