# 1,797 handwritten digits of 8 x 8 pixels, bundled with scikit-learn
_target_: runner.data.bundled.digits
split: ${split}
