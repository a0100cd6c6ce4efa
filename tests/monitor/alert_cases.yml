# For `promtool test rules`: each alert is quiet while all is well, and fires after its fault.
rule_files: [../../dashboards/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
- name: MillscanDown
  interval: 1m
  input_series:
  - {series: 'up{job="millscan"}', values: 1x10 0x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="MillscanDown",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="MillscanDown",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
- name: CameraDead
  interval: 1m
  input_series:
  - {series: 'millscan_camera_up{line="a",camera="b"}', values: 1x10 0x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="CameraDead",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="CameraDead",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
- name: CameraFrozen
  interval: 1m
  input_series:
  - {series: 'millscan_camera_frozen{line="a",camera="b"}', values: 0x10 1x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="CameraFrozen",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="CameraFrozen",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
- name: MetalGoingUninspected
  interval: 1m
  input_series:
  - {series: 'millscan_frames_total{line="a",camera="b",status="no_metal"}', values: 0+5x20}
  - {series: 'millscan_frames_total{line="a",camera="b",status="dropped"}', values: 0x10 1x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="MetalGoingUninspected",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="MetalGoingUninspected",alertstate="firing"})
    eval_time: 13m
    exp_samples:
    - {labels: '{}', value: 1}
- name: DefectRateSurge
  interval: 1m
  input_series:
  - {series: 'millscan_frames_total{line="a",camera="b",status="inspected"}', values: 0+20x150}
  - {series: 'millscan_defects_total{line="a",camera="b",class="crack"}', values: 0+3x120 380+20x29}
  promql_expr_test:
  - expr: count(ALERTS{alertname="DefectRateSurge",alertstate="firing"})
    eval_time: 115m
    exp_samples: []
  - expr: count(ALERTS{alertname="DefectRateSurge",alertstate="firing"})
    eval_time: 140m
    exp_samples:
    - {labels: '{}', value: 1}
- name: LampFading
  interval: 1m
  input_series:
  - {series: 'millscan_camera_brightness_ratio{line="a",camera="b"}', values: 0.6x60 0.55x60 0.35x60}
  promql_expr_test:
  - expr: count(ALERTS{alertname="LampFading",alertstate="firing"})
    eval_time: 115m
    exp_samples: []
  - expr: count(ALERTS{alertname="LampFading",alertstate="firing"})
    eval_time: 155m
    exp_samples:
    - {labels: '{}', value: 1}
- name: PipelineStalled
  interval: 1m
  input_series:
  - {series: 'millscan_queue_frames{instance="i",stage="extract"}', values: 5x30}
  - {series: 'millscan_batch_frames_count{instance="i",stage="write"}', values: 0+20x10 200x19}
  promql_expr_test:
  - expr: count(ALERTS{alertname="PipelineStalled",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="PipelineStalled",alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{}', value: 1}
- name: DiskLow
  interval: 1m
  input_series:
  - {series: millscan_disk_free_bytes, values: 500000000000x10 20000000000x20}
  - {series: millscan_disk_size_bytes, values: 1000000000000x31}
  promql_expr_test:
  - expr: count(ALERTS{alertname="DiskLow",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="DiskLow",alertstate="firing"})
    eval_time: 20m
    exp_samples:
    - {labels: '{}', value: 1}
- name: AlarmsDropped
  interval: 1m
  input_series:
  - {series: millscan_alarms_dropped_total, values: 0x10 3x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="AlarmsDropped",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="AlarmsDropped",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
- name: AlarmsNotDelivered
  interval: 1m
  input_series:
  - {series: 'millscan_alarm_output_up{output="mqtt"}', values: 1x10 0x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="AlarmsNotDelivered",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="AlarmsNotDelivered",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
- name: ReloadFailed
  interval: 1m
  input_series:
  - {series: millscan_reload_failed, values: 0x10 1x10}
  promql_expr_test:
  - expr: count(ALERTS{alertname="ReloadFailed",alertstate="firing"})
    eval_time: 9m
    exp_samples: []
  - expr: count(ALERTS{alertname="ReloadFailed",alertstate="firing"})
    eval_time: 15m
    exp_samples:
    - {labels: '{}', value: 1}
