"""Native code for this processor, written as LLVM IR. Nothing here knows about MLX."""
