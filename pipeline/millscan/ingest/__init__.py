"""Camera sources that produce numbered frames. A frame refers to a file and carries no pixels."""
