"""Learning to adapt: MAML, FOMAML, Reptile and ANIL, and few-shot classification."""
