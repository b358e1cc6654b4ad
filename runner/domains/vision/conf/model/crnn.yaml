# Convolutions and a bidirectional LSTM that read an image from left to right, for task=ctc
_target_: runner.domains.vision.models.strip_readers.CRNN
input_shape: ${facts.input_shape}
outputs: ${facts.outputs}
channels: 32
hidden: 64
dropout: 0.1
