# Parameters of the adaptive finder. finders/adaptive/tuning.py documents each, and
# `python -m tests.benchmarks.fit_tuning` fits them.
searches:
- kind: spot
  scale: 1
  strength_threshold: 0.664
  min_noise_fraction: 0.0215
  max_noise_fraction: 0.242
  dominant_polarity_weight: 0.468
  seed_threshold: 1.8
  growth_threshold: 1.2
  peak_fraction: 0.385
- kind: spot
  scale: 2
  strength_threshold: 0.897
  min_noise_fraction: 0.0161
  max_noise_fraction: 0.163
  dominant_polarity_weight: 0.916
  seed_threshold: 2.04
  growth_threshold: 1.1
  peak_fraction: 0.313
- kind: line
  scale: 2
  strength_threshold: 0.78
  min_noise_fraction: 0.00774
  max_noise_fraction: 0.174
  dominant_polarity_weight: 1.62
  growth_threshold: 1.46
- kind: patch
  scale: 4
  strength_threshold: 0.2
  min_noise_fraction: 0.025
  max_noise_fraction: 0.07
  dominant_polarity_weight: 0.3
  seed_threshold: 3.0
  growth_threshold: 0.9
  peak_fraction: 0.45
  median_window_px: 160
  has_reflected_border: true
- kind: patch
  scale: 8
  strength_threshold: 1.17
  min_noise_fraction: 0.025
  max_noise_fraction: 0.06
  dominant_polarity_weight: 0.3
  seed_threshold: 1.8
  growth_threshold: 0.9
  peak_fraction: 0.4
  median_window_px: 320
  has_reflected_border: true
- kind: edge
  scale: 1
  strength_threshold: 0.95
weights:
  spot:
    bright_divisor: 1.72
    snr_exponent: 1.72
    contrast_exponent: 0.47
    size_exponent: 0.237
    sharpness_exponent: 0.0
  line:
    bright_divisor: 1.0
    snr_exponent: 1.21
    contrast_exponent: 0.13
    size_exponent: 0.17
    sharpness_exponent: 0.0
  patch:
    bright_divisor: 0.943
    snr_exponent: 1.88
    contrast_exponent: 0.946
    size_exponent: 0.0331
    sharpness_exponent: 0.21
  edge:
    bright_divisor: 1
    snr_exponent: 0.5
    contrast_exponent: 0
    size_exponent: 0.12
    sharpness_exponent: 0.25
border_patch_factors:
- 0.86
- 0.93
merge_parameters:
  min_component_strength: 0.55
  rank_strength_exponent: 0.15
  touch_radius_px: 0.623
  duplicate_overlap_fraction: 0.29
  salience_strength_exponent: 0.517
  min_salience_ratio: 1.27
  max_touching_contrast_ratio: 2.31
  min_touching_strength: 0.411
  max_nearby_contrast_ratio: 3.63
  min_link_strength_ratio: 0.396
  max_collinear_gap_px: 20.8
  max_bend_gap_px: 14.3
  min_line_strength: 0.5
  max_speck_size_px: 34.1
  min_speck_strength: 0.391
  cluster_weight: 2.75
  cluster_count_exponent: 0.381
  standalone_strength_ratio: 0.574
  suppression_overlap_fraction: 0.087
  max_inner_area_ratio: 15.3
  max_outer_area_ratio: 2.04
  max_fragment_gap_px: 12.8
