"""Loading models and tokenizers, and the fast layers and kernels."""
