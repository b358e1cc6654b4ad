# 513 frequencies, and long frames
window: 1024
