"""Network definitions. They use only Keras layers and `keras.ops`, so that any backend runs them.

A classifier backbone maps (N, size, size, 1) float gray levels (0 to 255) to (N, D) embeddings.
"""
