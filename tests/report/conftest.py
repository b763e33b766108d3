from tests.finetune.conftest import encoder, glue, trained  # noqa: F401
