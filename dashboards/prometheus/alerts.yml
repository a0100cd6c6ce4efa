groups:
  - name: millscan
    rules:
      - alert: MillscanDown
        expr: up{job="millscan"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "millscan does not answer, so nothing is being inspected. Check its service."
      - alert: CameraDead
        expr: millscan_camera_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.camera }} on {{ $labels.line }} is dead. Check its cable and trigger."
      - alert: CameraFrozen
        expr: millscan_camera_frozen == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.camera }} on {{ $labels.line }} repeats one picture. Restart it."
      - alert: MetalGoingUninspected
        expr: >
          sum by (line, camera) (
            increase(millscan_frames_total{status!~"inspected|no_metal"}[5m])
          ) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.camera }} on {{ $labels.line }} is losing frames. The gaps table says why."
      # Defects in each inspected frame, against the six hours before the last half hour.
      - alert: DefectRateSurge
        expr: >
          sum by (line) (increase(millscan_defects_total[10m]))
            / sum by (line) (increase(millscan_frames_total{status="inspected"}[10m]))
          > 3 * sum by (line) (increase(millscan_defects_total[6h] offset 30m))
            / sum by (line) (increase(millscan_frames_total{status="inspected"}[6h] offset 30m))
          and sum by (line) (increase(millscan_defects_total[10m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Defects on {{ $labels.line }} have tripled. See their classes and lanes on Quality."
      - alert: LampFading
        expr: >
          avg_over_time(millscan_camera_brightness_ratio[15m])
          < 0.75 * avg_over_time(millscan_camera_brightness_ratio[7d] offset 30m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.camera }} on {{ $labels.line }} is a quarter darker. Check its lamp and lens."
      - alert: PipelineStalled
        expr: >
          sum by (instance) (millscan_queue_frames) > 0
          and sum by (instance) (increase(millscan_batch_frames_count{stage="write"}[2m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Frames are waiting and none is finished. See the fullest queue on Pipeline."
      - alert: DiskLow
        expr: >
          millscan_disk_free_bytes < 5e9
          or millscan_disk_free_bytes / millscan_disk_size_bytes < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The results' disk is nearly full, and the run will stop when it is. Make room."
      - alert: ReloadFailed
        expr: millscan_reload_failed == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A change of settings was refused, and the old ones go on. Run `millscan reload` to see why."

      - alert: AlarmsNotDelivered
        expr: millscan_alarm_output_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Alarms cannot be sent over {{ $labels.output }}. Check the connection, the password and the permissions."
      - alert: AlarmsDropped
        expr: increase(millscan_alarms_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Alarms that the plant never accepted are being dropped. Check what should receive them."
