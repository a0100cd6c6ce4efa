"""Frame decoding, metal region (ROI) detection and image quality measurement."""
