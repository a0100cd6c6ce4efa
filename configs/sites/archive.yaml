# Replays an archive of two milling lines. Relative paths resolve against this file's directory.
format: 1
recipe: ingot
lines:
  mill-1:
    pieces: {by: folder}  # top-left/4711/0001.bmp is the first frame of ingot 4711
    cameras:
      top-left:
        source: /archive/mill-1/top-left
        mm_per_px: 0.315
      top-right:
        source: /archive/mill-1/top-right
        mm_per_px: 0.315
        offset_mm: 1210  # the two fields of view overlap by 80 mm
        lag_mm: 10
  mill-2:
    pieces:
      by: pattern
      pattern: '(?P<piece>[A-Z]\d+)_(?P<counter>\d+)\.'  # A4711_0001.tif
      length_mm: 5900
    cameras:
      top:
        source: /archive/mill-2
        bit_depth: 12
        mm_per_px: 0.5
