# Parameters of the adaptive finder. finders/adaptive/tuning.py documents each, and
# `python -m tests.benchmarks.fit_tuning` fits them.
searches:
- kind: spot
  scale: 1
  strength_threshold: 1.31
  min_noise_fraction: 0.015
  max_noise_fraction: 0.15
  dominant_polarity_weight: 0.3
  seed_threshold: 1.9
  growth_threshold: 1.375
  peak_fraction: 0.3
- kind: spot
  scale: 2
  strength_threshold: 1.1
  min_noise_fraction: 0.012
  max_noise_fraction: 0.15
  dominant_polarity_weight: 0.3
  seed_threshold: 1.9
  growth_threshold: 1.1
  peak_fraction: 0.3
- kind: line
  scale: 1
  strength_threshold: 0.94
  min_noise_fraction: 0.005
  max_noise_fraction: 0.15
  dominant_polarity_weight: 0.4
  growth_threshold: 1.15
- kind: line
  scale: 2
  strength_threshold: 1.07
  min_noise_fraction: 0.005
  max_noise_fraction: 0.15
  dominant_polarity_weight: 0.4
  growth_threshold: 1.15
- kind: line
  scale: 4
  strength_threshold: 0.94
  min_noise_fraction: 0.005
  max_noise_fraction: 0.15
  dominant_polarity_weight: 0.4
  growth_threshold: 1.15
- kind: patch
  scale: 2
  strength_threshold: 1.18
  min_noise_fraction: 0.0136
  max_noise_fraction: 0.112
  dominant_polarity_weight: 0.2
  seed_threshold: 1.7
  growth_threshold: 0.8
  peak_fraction: 0.45
  median_window_px: 20
- kind: patch
  scale: 4
  strength_threshold: 1.38
  min_noise_fraction: 0.01
  max_noise_fraction: 0.08
  dominant_polarity_weight: 0.2
  seed_threshold: 1.6
  growth_threshold: 0.8
  peak_fraction: 0.5625
  median_window_px: 40
- kind: patch
  scale: 4
  strength_threshold: 1.97
  min_noise_fraction: 0.025
  max_noise_fraction: 0.07
  dominant_polarity_weight: 0.2
  seed_threshold: 2.0
  growth_threshold: 0.9
  peak_fraction: 0.625
  median_window_px: 160
  has_reflected_border: true
- kind: patch
  scale: 8
  strength_threshold: 2.11
  min_noise_fraction: 0.025
  max_noise_fraction: 0.06
  dominant_polarity_weight: 0.3
  seed_threshold: 1.8
  growth_threshold: 0.9
  peak_fraction: 0.5
  median_window_px: 320
  has_reflected_border: true
- kind: patch
  scale: 16
  strength_threshold: 3.31
  min_noise_fraction: 0.02
  max_noise_fraction: 0.05
  dominant_polarity_weight: 0.3
  seed_threshold: 1.8
  growth_threshold: 0.9
  peak_fraction: 0.4
  median_window_px: 640
  has_reflected_border: true
- kind: edge
  scale: 1
  strength_threshold: 0.95
weights:
  spot:
    bright_divisor: 1.91
    snr_exponent: 0.35
    contrast_exponent: 0.2
    size_exponent: 0.2
    sharpness_exponent: 0.0
  line:
    bright_divisor: 1.0
    snr_exponent: 0.79
    contrast_exponent: 0.11
    size_exponent: 0.19
    sharpness_exponent: 0.0
  patch:
    bright_divisor: 1.97
    snr_exponent: 0.95
    contrast_exponent: 0.13
    size_exponent: 0.34
    sharpness_exponent: 0.38
  edge:
    bright_divisor: 1
    snr_exponent: 0.5
    contrast_exponent: 0
    size_exponent: 0.12
    sharpness_exponent: 0.25
border_patch_factors:
- 0.4
- 0.71
merge_parameters:
  min_component_strength: 0.35
  rank_strength_exponent: 2.43
  touch_radius_px: 1.27
  duplicate_overlap_fraction: 0.27
  salience_strength_exponent: 1.25
  min_salience_ratio: 1.0
  max_touching_contrast_ratio: 2.09
  min_touching_strength: 0.98
  max_nearby_contrast_ratio: 2.28
  min_link_strength_ratio: 0.16
  max_collinear_gap_px: 7.36
  max_bend_gap_px: 6.92
  min_line_strength: 1.58
  max_speck_size_px: 25.5
  min_speck_strength: 0.47
  cluster_weight: 0.84
  cluster_count_exponent: 0.4
  standalone_strength_ratio: 1.08
  suppression_overlap_fraction: 0.27
  max_inner_area_ratio: 4.4
  max_outer_area_ratio: 6.16
  max_fragment_gap_px: 0.0
