# Hot-rolled steel strip, with the bundled detector trained on the NEU surface defect database.
format: 1
model: strip
# To also hold pieces with other types of defect, calibrate a copy of this recipe with:
# detect: {beside: true}
# Example grading rules. Replace them with your mill's acceptance criteria.
grading:
  rules:
    - {name: crazing or pitting, verdict: reject, classes: [crazing, pitted_surface], min_score: 0.5}
    - {name: surface defect, verdict: hold}
