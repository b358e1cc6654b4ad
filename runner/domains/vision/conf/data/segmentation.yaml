# @package _global_
# @reads /
# Folders of images and their masks, for a class at each pixel. Needs data.path.
defaults:
  - /task: segmentation
  - override /model: unet

data:
  _target_: runner.domains.vision.segmentation.reader.load_segmentation
  path: ???
  images: null  # a folder or a pattern inside path; null goes by the names
  masks: null
  classes: null  # a file, a list of names, or {name: value}; null looks for a file such as classes.txt
  void: null  # the values or classes to ignore; [] for none; null infers them
  threshold: null  # for two classes: values from this on are the foreground
  size: null  # what the model sees: a side, or [height, width]; null is at most 256 a side
  channels: null  # 1 or 3; null is 1 if every training image is grey
  mean: null  # on a scale of 0 to 1; null measures the training split
  std: null
  augment: null  # in training, any of [resized_crop, flip, trivial, erase]
  transform: null  # or your own, which takes an image and its mask
  task: ${facts.task}
  split: ${split}
loader:
  batch_size: 8
