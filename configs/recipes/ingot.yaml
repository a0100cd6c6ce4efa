# Milled aluminium ingots at about 0.3 mm per pixel, with the bundled classifier.
format: 1
shrink: 2
model: ingot
region:
  # Milled aluminium is bright, so a gray level threshold separates it from an illuminated belt.
  min_metal_level: 45
adaptive:
  tuning: milled
  gap_px: 32
  margin_px: 0
# Example grading rules. Replace them with your mill's acceptance criteria.
grading:
  rules:
    - {name: crack, verdict: reject, classes: [crack]}
    - {name: repeating mark, verdict: hold, repeating: true, classes: [slag_inclusion, adhesion_aluminium]}
    - {name: large slag, verdict: reject, classes: [slag_inclusion], min_size_mm: 25}
    - {name: slag, verdict: rework, classes: [slag_inclusion, pitted_slag_inclusion]}
    - {name: stuck metal, verdict: rework, classes: [adhesion_aluminium]}
    - {name: long scratch, verdict: rework, classes: [scratch], min_size_mm: 100}
    - name: much oxide or oil
      verdict: rework
      classes: [oxide_film, oil_stain]
      min_total_area_mm2: 5000
      per_length_mm: 1000
