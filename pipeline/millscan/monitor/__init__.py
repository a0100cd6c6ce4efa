"""Run monitoring: live statistics, Prometheus metrics and alarms."""
