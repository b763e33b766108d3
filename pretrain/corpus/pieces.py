"""To be removed with its last caller."""

from multicourse.pretrain.corpus.plaintext import pieces as pieces
