# @reads /
# Images in class folders, with or without train, val and test folders above them.
_target_: runner.domains.vision.images.load_images
path: ???
size: null  # a side, or [height, width]; null chooses from the training images
channels: null  # 1 or 3; null is 1 if every training image is grey
resize: null  # crop (the centre; the default), pad or stretch
crop_fraction: null  # with resize=crop, how much of the shorter side is kept; by default, all
resample: null  # the default is bilinear
mean: null  # on a scale of 0 to 1; null measures the training split
std: null
crop: 0  # in training, shift each image by up to this many pixels
flip: false  # in training, mirror half of the images
skip_unreadable: false
pretrained: ${oc.select:model.hf_processor,null}  # with model=hf, it settles each null above
split: ${split}
