"""The kernels for each kind of device."""
