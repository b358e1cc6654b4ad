# A small convolutional network for images: two 3x3 convolutions with pooling, then a linear head.
_target_: runner.domains.vision.models.cnn.CNN
input_shape: ${facts.input_shape}
outputs: ${facts.outputs}
channels: [16, 32]  # one stage for each entry; every stage halves the height and width
convolutions: 1  # in each stage: one number, or a list with one for each stage
batch_norm: false
hidden: []  # widths of dense layers before the output
dropout: 0.0  # before each dense layer
grid: 8  # larger feature maps are averaged down to this many cells a side
mirror: false  # outside training, average the scores of an image and its mirror image
