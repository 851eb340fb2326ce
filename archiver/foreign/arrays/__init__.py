"""Files of arrays: npy, npz, safetensors and the tensors of `torch.save`."""
