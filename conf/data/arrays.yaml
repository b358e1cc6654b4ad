# @reads .npz
# NumPy arrays x and y: a .npz file, or a folder of memory-mapped .npy files.
_target_: runner.data.arrays.load_arrays
path: ???
dtype: auto  # of x as the model gets it; auto is float32, or int64 under task=language
scale: auto  # standardise the inputs and regression targets: true, false, inputs or targets
task: ${facts.task}
split: ${split}
