BACKENDS = ("auto", "cpu", "cuda", "triton", "torch", "reference")
