"""What the benchmarks need to run aarch64 code under qemu-user."""
