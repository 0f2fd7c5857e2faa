# Makes a trained network an 8-bit integer one. It only measures ranges, so 100 photos are enough.
# The network is timm's ResNet-18, or that of the checkpoint in model.pretrained.
data:
  batch_size: 20
  crop: {kind: center}
  flip: false
model:
  pretrained: true
method:
  kind: hawq
  bits: 8
  momentum: 0.7
  input_percentile: 99.999
train:
  epochs: 1
  freeze_bn: true
  compile: false
  precision: fp32
optimizer:
  lr: 0
