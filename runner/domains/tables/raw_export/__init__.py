"""runner export --raw: a table's encoders and the model, as one ONNX graph."""
