"""The review server: a web application to browse results, label detections and record decisions."""
