# Metrics, settings and tables as CSV files in the run's folder
csv:
  _target_: runner.hooks.loggers.CSV
  file: metrics.csv
