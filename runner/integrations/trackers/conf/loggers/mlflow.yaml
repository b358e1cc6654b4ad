# MLflow, on a server or in ./mlflow.db
mlflow:
  _target_: runner.integrations.trackers.mlflow.MLflow
  tracking_uri: null # Default: MLFLOW_TRACKING_URI, or else sqlite:///mlflow.db
  experiment: null # Default: MLFLOW_EXPERIMENT_NAME, or else runner
  tags: null
