from tests.pretrain.starts import saved  # noqa: F401
