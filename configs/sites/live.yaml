# Three live lines, one for each type of camera input, with recording and alarms.
format: 1
recipe: ingot
time_zone: Europe/Berlin
retention: {pictures_days: 90, rows_days: 400}
lines:
  mill-1:
    pieces: {by: belt, min_gap_mm: 200}
    cameras:
      top:
        genicam:
          producer: /opt/camera/producer.cti
          serial: "40123456"
          features: {PixelFormat: Mono8, Height: 1024}
        mm_per_px: 0.315
  mill-2:
    pieces: {by: folder}
    cameras:
      top: {watch: /mnt/old-system/top, mm_per_px: 0.315}
  saw:
    cameras:
      end:
        rtsp: {url: "rtsp://saw-camera/stream1", credentials_env: SAW_CAMERA}
live:
  record: /data/recordings
  record_budget_gb: 500
alarms:
  mqtt: {host: broker, tls: true, credentials_env: BROKER_LOGIN}
  opcua: {endpoint: "opc.tcp://127.0.0.1:4840"}
