"""The few primitives that everything rests on, their kernels, and all device policy."""
