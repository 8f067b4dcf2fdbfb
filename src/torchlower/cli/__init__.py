"""The commands `torchlower` and `torchlower-opt`."""
