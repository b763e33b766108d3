from tests.finetune.conftest import encoder, trained  # noqa: F401
