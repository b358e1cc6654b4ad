# 129 frequencies, and short frames
window: 256
