"""From LLVM IR to running machine code."""
