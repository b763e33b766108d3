"""To be removed with its last caller."""

from multicourse.pretrain.corpus.vocabulary import lowest_hashes as lowest_hashes
