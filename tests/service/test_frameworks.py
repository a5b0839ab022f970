"""Runs the recipes in the docs, with the real frameworks, against a real server."""

import re
from pathlib import Path

import pytest
from langchain_core.documents import Document as Chunk
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core import Document, MockEmbedding, VectorStoreIndex
from llama_index.core.node_parser import SentenceSplitter

from blender.settings import DEFAULT_MODEL
from service.measure.questions.question import sample_documents
from tests.support import tiny
from tests.support.servers import learning_done, metric, serving, store

DOCUMENTS = sample_documents()[:4]


@pytest.fixture
def client(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=8192)
    with serving(model, tmp_path / "store", "--served-model-name", DEFAULT_MODEL) as client:
        yield client


def recipe(heading, client, **given):
    page = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace("http://127.0.0.1:8000", str(client.base_url).rstrip("/")), given)
    return given


def share_of_hits(client, ask):
    """Of the prompt's tokens, how many had stored KV."""
    names = ["looked_up_tokens_total", "missed_tokens_total", "prompt_tokens_total"]
    before = [metric(client, name) for name in names]
    assert ask()
    found, missed, total = (metric(client, name) - old for name, old in zip(names, before, strict=True))
    return (found - missed) / total


def test_a_langchain_app_gets_hits_once_its_chunks_are_learned(client):
    chunks = RecursiveCharacterTextSplitter(chunk_size=700, chunk_overlap=60).split_text(
        "\n\n".join(document.text for document in DOCUMENTS)
    )
    retriever = InMemoryVectorStore.from_texts(chunks, DeterministicFakeEmbedding(size=8)).as_retriever(
        search_kwargs={"k": len(chunks)}
    )
    chain = recipe("LangChain", client, retriever=retriever)["chain"]
    for question in ("Which ferry?", "What cargo?"):
        chain.invoke(question)
    learning_done(client)
    assert share_of_hits(client, lambda: "".join(chain.stream("How many cars?"))) > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("small_gains_count")
def test_a_langchain_conversation_reuses_its_passages_and_the_history_behind_them(tmp_path):
    stored = sample_documents()[:9]
    turns = iter([stored[:3], stored[3:6], stored[6:]])
    retriever = RunnableLambda(lambda _: [Chunk(document.body) for document in next(turns)])
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, "--served-model-name", DEFAULT_MODEL) as client:
        store(client, stored)
        first, *later = recipe("LangChain with history", client, retriever=retriever)["history"][1::2]
        passages, prefixes = metric(client, "reused_tokens_total"), metric(client, "prefix_cache_hits_total")
        assert metric(client, "missed_tokens_total") == 0
        # Each turn has three passages, and the one that its question names is recomputed whole.
        assert passages > metric(client, "looked_up_tokens_total") / 3
    assert "22" in first.text
    cached = sum(answer.usage_metadata["input_token_details"]["cache_read"] for answer in (first, *later))
    assert cached > passages + prefixes


def test_a_llamaindex_app_gets_hits_on_its_own_chunks_of_stored_documents(client):
    store(client, DOCUMENTS)
    index = VectorStoreIndex.from_documents(
        [Document(text=document.text, metadata={"file_path": document.id}) for document in DOCUMENTS],
        embed_model=MockEmbedding(embed_dim=8),
        transformations=[SentenceSplitter(chunk_size=128, chunk_overlap=0, tokenizer=str.split)],
    )
    engine = recipe("LlamaIndex", client, index=index)["engine"]
    engine.query("Which ferry?")
    learning_done(client)
    assert share_of_hits(client, lambda: str(engine.query("How many cars?"))) > 0.6
    assert metric(client, "http_requests_total", route="/v1/completions") == 3
