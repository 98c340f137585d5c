"""Machine code for small networks, which LLVM compiles for this CPU when it is first needed."""
