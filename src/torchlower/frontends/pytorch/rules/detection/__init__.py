"""The operators of detection models. Each formula serves both torchvision and ONNX."""
