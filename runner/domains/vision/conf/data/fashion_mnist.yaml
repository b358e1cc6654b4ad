# Fashion-MNIST: 70,000 pictures of clothes in 10 classes, 28x28, downloaded once.
_target_: runner.domains.vision.mnist.load_mnist
name: fashion_mnist
path: null  # a folder with the four IDX files; null finds or downloads them
url: null  # a mirror to download from
classes: null  # class names, for another data set in the same format
crop: 0  # in training, shift each image by up to this many pixels
flip: false  # in training, mirror half of the images
augment: null  # in training, any of [resized_crop, flip, trivial, erase]
split: ${split}
