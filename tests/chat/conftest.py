from functools import cache

import pytest

import scrimp


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Returns the folder of a small model of a family, with its weights in bf16."""
    from tests.chat.models import save_model

    @cache
    def folder(family="llama", template="chatml"):
        return save_model(tmp_path_factory.mktemp(family), family, template)

    return folder


@pytest.fixture(scope="session")
def tuned(base, tmp_path_factory):
    """A run with an adapter, which has learned to end its answers."""
    from tests.chat.models import chat_config, conversations

    folder = tmp_path_factory.mktemp("tuned")
    settings = {"lora": 4, "steps": 30, "lr": 0.02, "holdout": 4, "batch_sentences": 8}
    return scrimp.train(chat_config(folder, base(), conversations(40, longest=2), **settings))
