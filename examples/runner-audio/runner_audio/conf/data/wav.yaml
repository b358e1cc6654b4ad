# @package _global_
# WAV files in a folder for each class. Needs data.path.
defaults:
  - /spectrogram: coarse
  - /task: audio

data:
  _target_: runner_audio.reader.load_clips
  path: ???
  seconds: 1.0 # Each clip is cut or padded to this length.
  window: ${spectrogram.window}
  split: ${split}
