# @reads /
# Images in class folders, with or without train, val and test folders above them.
_target_: runner.domains.vision.images.load_images
path: ???
size: null  # a side, or [height, width]; null chooses from the training images
channels: null  # 1 or 3; null is 1 if every training image is grey
resize: null  # crop (the centre; the default), pad or stretch
crop_fraction: null  # with resize=crop, how much of the shorter side is kept; by default, all
resample: null  # the default is bilinear
background: auto  # under transparent pixels: white, or auto, which is white unless that hides the image
mean: null  # on a scale of 0 to 1; null measures the training split
std: null
crop: 0  # in training, shift each image by up to this many pixels
flip: false  # in training, mirror half of the images
augment: null  # in training, any of [resized_crop, flip, trivial, erase]
transform: null  # or your own, as my_module.augment or with _target_
skip_unreadable: false
pretrained: ${oc.select:model.hf_processor,null}  # with model=hf or timm, it settles each null above
split: ${split}
