"""Kernel compilation and caching, and the LLVM intrinsics that kernels use."""
